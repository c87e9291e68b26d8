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
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy import fallback
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.run.ownership import new_id
from tfckpt_hooks.runtime.threads import in_background, is_done
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.store import ABSENT, Body, StoreError
from tfckpt_hooks.training.routes.base import Route, Snapshot
from tfckpt_hooks.training.routes.direct_round import DirectRound, Refused
from tfckpt_hooks.training.routes.gather import GatherRoute
from tfckpt_hooks.training.routes.host_writer import HostWriter
from tfckpt_hooks.training.snapshot.copies import Shard
from tfckpt_hooks.training.snapshot.switchboard import Switchboard

_POLL = 0.1
_PROBE_INTERVAL = 2.0
_PROBE_LIMIT = 5.0
_PROBE_ATTEMPTS = 5


class DirectRoute(Route):
    def __init__(
        self, shards: list[Shard], board: Switchboard, writer: BackgroundPublisher
    ) -> None:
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

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        if snapshot.session is not self._session:  # Its workers may be new ones.
            self._session, self._hosts = snapshot.session, collections.defaultdict(threading.Lock)
        # Or in an outage each save would add to a host's hung writes, and to its temporary files.
        free = [shard for shard in self._shards if not self._hosts[shard.host].locked()]
        if self._writer.failure:
            self._fallback.fill(pending, snapshot)
            return
        with contextlib.closing(DirectRound(pending, snapshot, self._writer)) as writes:
            running = {
                writes.start(shard, self._host_writers[shard.number], self._hosts[shard.host])
                for shard in free
            }
            reason = self._wait_for_hosts(pending, snapshot, running, writes)
            missing = self._missing(pending)
            self._fell_back = bool(missing)
            if missing:
                listed = "; ".join(map(str, missing))
                logger.warning(
                    "step %d: %s. Gathering to the stage: %s.", snapshot.step, reason, listed
                )
                snapshot.note_progress()
                self._fallback.gather(pending, snapshot, missing)

    def _missing(self, pending: PendingCheckpoint) -> list[Shard]:
        return [shard for shard in self._shards if not pending.has_shard(shard.number)]

    def _wait_for_hosts(
        self,
        pending: PendingCheckpoint,
        snapshot: Snapshot,
        running: set[Future[None]],
        writes: DirectRound,
    ) -> str:
        """Returns once waiting alone will not do, with the reason why any shard is missing."""
        reason = "an earlier write has not returned"
        self._probing = None
        while running:
            done, running = concurrent.futures.wait(
                running, _POLL, concurrent.futures.FIRST_COMPLETED
            )
            snapshot.check()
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
                snapshot.note_progress()
            doubt = running and self._doubt(pending, snapshot, self._missing(pending))
            if doubt:
                return doubt
        return reason

    def _doubt(
        self, pending: PendingCheckpoint, snapshot: Snapshot, missing: Collection[Shard]
    ) -> str | None:
        sizes = [snapshot.size_of(shard) for shard in missing]
        idle, time_left = time.monotonic() - snapshot.last_progress, snapshot.time_left()
        if fallback.is_last_chance(sizes, time_left):
            return f"only {format_seconds(time_left)} are left"
        patience = min(self._writer.settings.retry.deadline, snapshot.idle_limit or math.inf)
        if math.isinf(time_left) and idle >= fallback.idle_limit(sizes, patience):
            return f"no shard has arrived for {format_seconds(idle)}"
        if self._writer.failure:
            return "the writer has given up on the bucket"
        pressed = snapshot.awaited or self._fell_back or math.isfinite(time_left)
        if (pressed or idle >= fallback.gather_seconds(sizes)) and self._bucket_is_failing(pending):
            return "the bucket is failing"
        return None

    def _bucket_is_failing(self, pending: PendingCheckpoint) -> bool:
        """TensorFlow retries in silence for minutes, so the client asks the bucket itself."""
        now = time.monotonic()
        if self._probing is None:
            if now - self._probed >= _PROBE_INTERVAL or self._fell_back:
                self._probed = now
                self._probing = in_background("probe", functools.partial(self._probe, pending))
            return False
        if is_done(self._probing, 0):
            probe, self._probing, self._fell_back = self._probing, None, False
            return not probe.result()
        # The probe may only be queued behind an earlier step's parts.
        return now - max(self._probed, self._writer.last_progress()) >= _PROBE_LIMIT

    def _probe(self, pending: PendingCheckpoint) -> bool:
        for _ in range(_PROBE_ATTEMPTS):
            name = f"{pending.save.parts}probe-{new_id(self._writer.publisher.run.rng)}"
            try:
                self._writer.store.write(name, Body.of_bytes(b""), ABSENT)
                return True
            except CheckpointError:
                time.sleep(0.1)
        return False
