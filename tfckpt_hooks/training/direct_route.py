"""Route "direct": each worker writes its shard to the bucket, when the client says so.

What the workers cannot get there in time is gathered to the stage as well. Their writes go on
meanwhile, and whichever copy of a shard is first to be whole is the one that counts.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from concurrent.futures import Future
from typing import Any, Collection

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy import fallback
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.draft import Draft
from tfckpt_hooks.publish.ownership import new_id
from tfckpt_hooks.publish.workers import in_background, is_done
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.storage.store import ABSENT, Body, StoreError
from tfckpt_hooks.training.capture import Capture, Route
from tfckpt_hooks.training.direct_round import DirectRound, Refused
from tfckpt_hooks.training.gather_route import GatherRoute
from tfckpt_hooks.training.host_writer import HostWriter
from tfckpt_hooks.training.snapshot import Shard
from tfckpt_hooks.training.switchboard import Switchboard

_POLL = 0.1
_PROBE_INTERVAL = 2.0
_PROBE_LIMIT = 5.0
_PROBE_ATTEMPTS = 5


class DirectRoute(Route):
    def __init__(self, shards: list[Shard], board: Switchboard, writer: Writer) -> None:
        self._shards = shards
        self._writer = writer
        self._fallback = GatherRoute(shards, board)
        connections = writer.settings.rate.connections_per_host
        self._host_writers = [HostWriter(shard, connections, board) for shard in shards]
        self._session: Any = None
        self._hosts: dict[str, threading.Lock] = {}  # Each is held while its host writes.
        self._fell_back = False
        self._probing: Future[bool] | None = None
        self._probed = -math.inf

    @property
    def is_writing(self) -> bool:
        return any(lock.locked() for lock in list(self._hosts.values()))

    def fill(self, draft: Draft, capture: Capture) -> None:
        if capture.session is not self._session:  # Its workers may be new ones.
            self._session, self._hosts = capture.session, collections.defaultdict(threading.Lock)
        # Or in an outage each save would add to a host's hung writes, and to its temporary files.
        free = [shard for shard in self._shards if not self._hosts[shard.host].locked()]
        if self._writer.failure:
            self._fallback.fill(draft, capture)
            return
        with contextlib.closing(DirectRound(draft, capture, self._writer)) as writes:
            running = {
                writes.start(shard, self._host_writers[shard.number], self._hosts[shard.host])
                for shard in free
            }
            reason = self._wait_for_hosts(draft, capture, running, writes)
            missing = self._missing(draft)
            self._fell_back = bool(missing)
            if missing:
                listed = "; ".join(map(str, missing))
                logger.warning(
                    "step %d: %s. Gathering to the stage: %s.", capture.step, reason, listed
                )
                capture.note_progress()
                self._fallback.gather(draft, capture, missing)

    def _missing(self, draft: Draft) -> list[Shard]:
        return [shard for shard in self._shards if not draft.has_shard(shard.number)]

    def _wait_for_hosts(
        self, draft: Draft, capture: Capture, running: set[Future[None]], writes: DirectRound
    ) -> str:
        """Returns once waiting alone will not do, with the reason why any shard is missing."""
        reason = "an earlier write has not returned"
        self._probing = None
        while running:
            done, running = concurrent.futures.wait(
                running, _POLL, concurrent.futures.FIRST_COMPLETED
            )
            capture.check()
            for task in done:
                try:
                    task.result()
                except Refused as error:
                    return (
                        f"{error}. Saves are slow, and RESTORES WILL FAIL TOO, until the "
                        "workers' service account has roles/storage.objectUser on the bucket"
                    )
                except StoreError as error:
                    reason = str(error)
            if writes.is_being_paced:
                capture.note_progress()
            doubt = running and self._doubt(draft, capture, self._missing(draft))
            if doubt:
                return doubt
        return reason

    def _doubt(self, draft: Draft, capture: Capture, missing: Collection[Shard]) -> str | None:
        sizes = [capture.size_of(shard) for shard in missing]
        idle, time_left = time.monotonic() - capture.last_progress, capture.time_left()
        if fallback.is_last_chance(sizes, time_left):
            return f"only {format_seconds(time_left)} are left"
        patience = min(self._writer.settings.retry.deadline, capture.idle_limit or math.inf)
        if math.isinf(time_left) and idle >= fallback.idle_limit(sizes, patience):
            return f"no shard has arrived for {format_seconds(idle)}"
        if self._writer.failure:
            return "the writer has given up on the bucket"
        pressed = capture.awaited or self._fell_back or math.isfinite(time_left)
        if (pressed or idle >= fallback.gather_seconds(sizes)) and self._bucket_is_failing(draft):
            return "the bucket is failing"
        return None

    def _bucket_is_failing(self, draft: Draft) -> bool:
        """TensorFlow retries in silence for minutes, so the client asks the bucket itself."""
        now = time.monotonic()
        if self._probing is None:
            if now - self._probed >= _PROBE_INTERVAL or self._fell_back:
                self._probed = now
                self._probing = in_background("probe", functools.partial(self._probe, draft))
            return False
        if is_done(self._probing, 0):
            probe, self._probing, self._fell_back = self._probing, None, False
            return not probe.result()
        # The probe may only be queued behind an earlier step's parts.
        return now - max(self._probed, self._writer.last_progress()) >= _PROBE_LIMIT

    def _probe(self, draft: Draft) -> bool:
        for _ in range(_PROBE_ATTEMPTS):
            name = f"{draft.save.parts}probe-{new_id(self._writer.publisher.run.rng)}"
            try:
                self._writer.store.write(name, Body.of_bytes(b""), ABSENT)
                return True
            except CheckpointError:
                time.sleep(0.1)
        return False
