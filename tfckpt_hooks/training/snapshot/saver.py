"""What stands in for `Saver.save`: take the snapshot, and stage it in the background."""

from __future__ import annotations

import functools
import math
import time
from concurrent.futures import Future
from typing import Any, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.stager import Job, Stager
from tfckpt_hooks.runtime.threads import in_background, is_done, yield_to_training
from tfckpt_hooks.runtime.waiting import Stuck
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.routes.base import Snapshot, SnapshotLost
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.stalls import SaveWatch

_POLL = 0.1
_ABANDON_WAIT = 10.0
_MAX_LOSSES_IN_A_ROW = 2  # In one session. Training on would put ever more steps at risk.
_SESSION_ENDED = "its session ended first"


class SnapshotSaver:
    """One snapshot at a time: the next waits until this one is staged."""

    def __init__(
        self, writer: BackgroundPublisher, ops: SnapshotGraph, time_left: Callable[[], float]
    ) -> None:
        self._time_left = time_left
        self._silent_hosts: Callable[[], list[str]] = list
        self._writer = writer
        self._ops = ops
        self._stager = Stager(writer)
        self._staging: Future[None] | None = None
        self._watch: SaveWatch | None = None
        self._paused_at = math.nan
        self._losses_in_a_row = 0
        self.snapshot: Snapshot | None = None
        self.last_step: int | None = None  # Restored, or saved and not lost.
        self.last_was_lost = False
        self.stuck: CheckpointError | None = None
        self.pause = 0.0

    @property
    def should_not_linger(self) -> bool:
        """Whether waiting for the session to close would be long, or cost a hurried exit."""
        return self._must_stop() or self._ops.route.is_writing or math.isfinite(self._time_left())

    def start_session(
        self, restored_step: int | None, silent_hosts: Callable[[], list[str]]
    ) -> None:
        self.last_step, self.last_was_lost = restored_step, False
        self._losses_in_a_row = 0
        self._silent_hosts = silent_hosts

    def warm_up(self, session: Any, step: int) -> None:
        """For a session that begins without a save. Its first may be SIGTERM's, with no time to
        spare for allocations and graph passes."""
        snapshot = self.snapshot = Snapshot(session, step)
        try:
            self._ops.snapshot.take(session)
            self._ops.warm_up(snapshot)
        finally:
            self.snapshot = None

    def begin_pause(self, session: Any, step: int) -> Snapshot | None:
        """Call before other listeners prepare the variables, so that a hang there is seen too."""
        if step == self.last_step:
            return None
        if self.last_step is not None and step < self.last_step:
            raise CheckpointError(
                f"The global step went back from {self.last_step} to {step}, and a committed step "
                "is never rewritten. To go back, use `tfckpt repair --step` or a new model_dir."
            )
        snapshot = self.snapshot
        if snapshot is None or (snapshot.step, snapshot.phase) != (step, "snapshot"):
            self._paused_at = time.monotonic()
            self.wait_until_staged()
            self._check()
            snapshot = self.snapshot = Snapshot(session, step, self._time_left)
        return snapshot

    def save(self, session: Any, prefix: str, step: int) -> None:
        snapshot = self.begin_pause(session, step)
        if snapshot is None:
            return
        snapshot.measures = self._ops.snapshot.take(session)
        snapshot.enter("staging")
        self.last_step, self.last_was_lost = step, False
        stage = functools.partial(self._stage, snapshot, prefix, self._writer.clock.time())
        self._staging = in_background("stage", stage)
        if not self._ops.copies:
            self.wait_until_staged()
        self.pause = time.monotonic() - self._paused_at
        kept = " saved to memory;" if self._ops.copies else ":"
        message = f"step {step}{kept} training paused for {format_seconds(self.pause)}."
        self._writer.journal.tell("snapshot", message, step=step, seconds=self.pause)

    def wait_until_staged(self, timeout: float = math.inf) -> bool:
        """`supervise` bounds this wait."""
        give_up = time.monotonic() + timeout
        staging, snapshot = self._staging, self.snapshot
        if snapshot and snapshot.phase != "snapshot":
            snapshot.awaited = True
        while staging and not is_done(staging, _POLL):
            self._check()
            self._writer.clock.check()
            if time.monotonic() >= give_up:
                return False
        return True

    def session_ending(self, idle_limit: float) -> None:
        """Gives the staging its last chance, for as long as it makes progress."""
        snapshot = self.snapshot
        if snapshot is None:
            return
        snapshot.awaited, snapshot.idle_limit = True, idle_limit
        began = time.monotonic()
        while self.snapshot is snapshot and snapshot.phase != "snapshot":
            progress = snapshot.last_progress
            if self._stager.waiting_for_room:
                progress = self._writer.last_progress()
            elif snapshot.phase == "syncing" or self._ops.route_name == "local":
                progress = time.monotonic()  # Our own disk is trusted as far as `supervise` allows.
            if self._must_stop() or time.monotonic() - max(began, progress) > idle_limit:
                snapshot.abandon(_SESSION_ENDED)
                return
            time.sleep(0.02)

    def session_ended(self) -> None:
        staging, snapshot = self._staging, self.snapshot
        wait = _POLL if self._must_stop() else _ABANDON_WAIT
        if snapshot and staging and not is_done(staging, wait):
            self._report_lost(snapshot, _SESSION_ENDED)
        self.snapshot = self._staging = None

    def give_up(self, reason: str) -> None:
        """Reports the snapshot in flight as lost, without waiting for anything."""
        snapshot = self.snapshot
        if snapshot:
            snapshot.abandon(reason)
            self._report_lost(snapshot, reason)

    def supervise(self) -> None:
        """Call every second or so. Reports a slow save, and gives it up at the deadline."""
        snapshot = self.snapshot
        if snapshot and self._stager.waiting_for_room:  # That wait has its own reports and limit.
            snapshot.note_progress()
        if snapshot is None or self.stuck or self._stager.waiting_for_room:
            self._watch = None
            return
        if self._watch is None or self._watch.snapshot is not snapshot:
            self._watch = SaveWatch(snapshot, self._ops.shards, self._silent_hosts, self._writer)
        try:
            self._watch.patience.check()
        except Stuck as error:
            self._writer.fail(CheckpointError(f"{error} Check that host, then restart the job."))
            snapshot.abandon("it was stuck")
            self.stuck = self._writer.failure

    def forget(self, step: int) -> None:
        """It was lost after it was staged, so it may be saved again."""
        if step == self.last_step:
            self.last_step, self.last_was_lost = None, True

    def _check(self) -> None:
        """A failure of the bucket does not stop the staging, which is then all the more needed."""
        if not self._writer.can_stage:
            self._writer.check()

    def _must_stop(self) -> bool:
        return self.stuck is not None or self._writer.clock.cancelled

    def _stage(self, snapshot: Snapshot, prefix: str, taken: float) -> None:
        def fill(pending: PendingCheckpoint) -> None:
            snapshot.enter("staging")
            self._ops.fill(pending, snapshot)
            snapshot.enter("syncing")

        yield_to_training()
        shards = self._ops.shards
        job = Job(
            prefix=prefix,
            step=snapshot.step,
            time=taken,
            shard_count=len(shards),
            tensor_bytes=sum(map(snapshot.size_of, shards)),
            other_bytes=self._ops.other_bytes,
            meta_graph=self._ops.meta_graph,
            fill=fill,
            check=snapshot.check,
        )
        try:
            self._stager.stage(job)
            self._losses_in_a_row = 0
        except SnapshotLost as reason:
            self._report_lost(snapshot, str(reason))
            self._losses_in_a_row += 1
            if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
                problem = f"{self._losses_in_a_row} snapshots in a row were lost: {reason}"
                self._writer.fail(CheckpointError(f"{problem}. Check that host, then restart."))
        except Exception as error:
            self._writer.fail(error)
            self._report_lost(snapshot, "the writer has stopped")
        finally:
            if self.snapshot is snapshot:
                self.snapshot = None

    def _report_lost(self, snapshot: Snapshot, reason: str) -> None:
        if snapshot.phase != "lost":
            snapshot.phase = "lost"
            if self.snapshot is snapshot:
                self.last_step, self.last_was_lost = None, True
            message = f"step {snapshot.step} was lost before it was staged: {reason}."
            self._writer.journal.tell("lost", message, step=snapshot.step)
