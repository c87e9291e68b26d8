"""Route "direct": each worker writes its shard to the bucket, when the client says so.

What the workers cannot get there in time is gathered to the stage as well. Their writes go on
meanwhile, and whichever copy of a shard is first to be whole is the one that counts.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tfckpt_hooks.errors import CheckpointError, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy import fallback
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.run.ownership import new_id
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import Turns, in_background
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body
from tfckpt_hooks.training.routes.base import Refused, Route
from tfckpt_hooks.training.routes.direct_round import DirectRound
from tfckpt_hooks.training.snapshot.snapshot import Snapshot

if TYPE_CHECKING:
    from tfckpt_hooks.training.routes.gather import GatherRoute
    from tfckpt_hooks.training.routes.host_writer import HostWriter
    from tfckpt_hooks.training.snapshot.copies import Shard

_PROBE_INTERVAL = 2.0
_PROBE_LIMIT = 5.0
_PROBE_ATTEMPTS = 5


class DirectRoute(Route):
    def __init__(
        self,
        shards: list[Shard],
        host_writers: list[HostWriter],
        gather: GatherRoute,
        connection: Connection,
        reader: RunReader,
        health: Health,
    ) -> None:
        self._shards = shards
        self._host_writers = host_writers
        self._gather = gather
        self._connection, self._store = connection, connection.single_attempts
        self._clock, self._rng, self._retry = connection.clock, connection.rng, connection.retry
        self._reader = reader
        self._health = health
        self._session: Any = None
        self._hosts: dict[str, Turns] = {}  # Each is taken while its host writes.
        self._fell_back = False
        self._probing: Future[bool] | None = None
        self._probed = -math.inf

    @property
    def is_writing(self) -> bool:
        return any(host.taken for host in list(self._hosts.values()))

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        if snapshot.session is not self._session:  # Its workers may be new ones.
            self._session = snapshot.session
            self._hosts = collections.defaultdict(lambda: Turns(self._clock))
        # Their shards wait, or in an outage each save would add to a host's hung writes.
        busy = {host for host, turns in self._hosts.items() if turns.taken}
        if self._health.failure:
            self._gather.fill(pending, snapshot)
            return
        writes = DirectRound(pending, snapshot, self._connection, self._reader)
        with contextlib.closing(writes):
            running = {
                writes.start(s, self._host_writers[s.number], self._hosts[s.host]): s.host in busy
                for s in self._shards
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
                self._gather.gather(pending, snapshot, missing)

    def _missing(self, pending: PendingCheckpoint) -> list[Shard]:
        return [shard for shard in self._shards if not pending.has_shard(shard.number)]

    def _wait_for_hosts(
        self,
        pending: PendingCheckpoint,
        snapshot: Snapshot,
        running: dict[Future[None], bool],  # With whether its host was busy.
        writes: DirectRound,
    ) -> str:
        """Returns once waiting alone will not do, with the reason why any shard is missing."""
        reason, self._probing = "an earlier write has not returned", None

        def is_over() -> bool:
            nonlocal reason
            snapshot.check()
            for task in [task for task in running if task.done()]:
                del running[task]
                try:
                    task.result()
                except Refused as error:
                    reason = (
                        f"{error}. Saves are slow, and RESTORES WILL FAIL TOO, until the "
                        "workers' service account has roles/storage.objectUser on the bucket"
                    )
                    return True
                except StoreError as error:
                    reason = str(error)
            if writes.is_being_paced:
                snapshot.note_progress()
            # After SIGTERM a busy host is waited for, since a gather may take too long.
            if all(running.values()) and math.isinf(self._clock.exit_at):
                return True
            doubt = self._doubt(pending, snapshot) if running else None
            reason = doubt or reason
            return bool(doubt) or not running

        wait_until(self._clock, is_over, LIMITED_ELSEWHERE)
        return reason

    def _doubt(self, pending: PendingCheckpoint, snapshot: Snapshot) -> str | None:
        sizes = [snapshot.size_of(shard) for shard in self._missing(pending)]
        idle, time_left = self._clock.monotonic() - snapshot.last_progress, self._clock.time_left()
        if fallback.is_last_chance(sizes, time_left):
            return f"only {format_seconds(time_left)} are left"
        patience = min(self._retry.deadline, snapshot.idle_limit or math.inf)
        if math.isinf(time_left) and idle >= fallback.idle_limit(sizes, patience):
            return f"no shard has arrived for {format_seconds(idle)}"
        if self._health.failure:
            return "the writer has given up on the bucket"
        pressed = snapshot.awaited or self._fell_back or math.isfinite(time_left)
        if (pressed or idle >= fallback.gather_seconds(sizes)) and self._bucket_is_failing(pending):
            return "the bucket is failing"
        return None

    def _bucket_is_failing(self, pending: PendingCheckpoint) -> bool:
        """TensorFlow retries in silence for minutes, so the client asks the bucket itself."""
        now = self._clock.monotonic()
        if self._probing is None:
            if now - self._probed >= _PROBE_INTERVAL or self._fell_back:
                probe = functools.partial(self._probe, pending.save.parts)
                self._probed, self._probing = now, in_background(self._clock, "probe", probe)
            return False
        if self._probing.done():
            probing, self._probing, self._fell_back = self._probing, None, False
            return not probing.result()
        # The probe may only be queued behind an earlier step's parts.
        return now - max(self._probed, self._health.last_progress()) >= _PROBE_LIMIT

    def _probe(self, parts: str) -> bool:
        for _ in range(_PROBE_ATTEMPTS):
            try:
                self._store.write(f"{parts}probe-{new_id(self._rng)}", Body.of_bytes(b""), ABSENT)
                return True
            except CheckpointError:
                self._clock.sleep(0.1)
        return False
