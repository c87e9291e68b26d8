"""What stands in for `Saver.save`: take the snapshot, and stage it in the background."""

from __future__ import annotations

import functools
import math
import time
from concurrent.futures import Future
from typing import Any, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.draft import Draft
from tfckpt_hooks.publish.patience import Stuck
from tfckpt_hooks.publish.stager import Job, Stager
from tfckpt_hooks.publish.workers import in_background, is_done, yield_to_training
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.training.capture import Capture, SnapshotLost
from tfckpt_hooks.training.graph_ops import GraphOps
from tfckpt_hooks.training.save_watch import SaveWatch

_POLL = 0.1
_ABANDON_WAIT = 10.0
_MAX_LOSSES_IN_A_ROW = 2  # In one session. Training on would put ever more steps at risk.
_SESSION_ENDED = "its session ended first"


class Saving:
    """One snapshot at a time: the next waits until this one is staged."""

    def __init__(self, writer: Writer, ops: GraphOps, time_left: Callable[[], float]) -> None:
        self._time_left = time_left
        self._silent_hosts: Callable[[], list[str]] = list
        self._writer = writer
        self._ops = ops
        self._stager = Stager(writer)
        self._staging: Future[None] | None = None
        self._watch: SaveWatch | None = None
        self._paused_at = math.nan
        self._losses_in_a_row = 0
        self.capture: Capture | None = None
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
        capture = self.capture = Capture(session, step)
        try:
            self._ops.snapshot.take(session)
            self._ops.warm_up(capture)
        finally:
            self.capture = None

    def begin_pause(self, session: Any, step: int) -> Capture | None:
        """Call before other listeners prepare the variables, so that a hang there is seen too."""
        if step == self.last_step:
            return None
        if self.last_step is not None and step < self.last_step:
            raise CheckpointError(
                f"The global step went back from {self.last_step} to {step}, and a committed step "
                "is never rewritten. To go back, use `tfckpt repair --step` or a new model_dir."
            )
        capture = self.capture
        if capture is None or (capture.step, capture.phase) != (step, "snapshot"):
            self._paused_at = time.monotonic()
            self.wait_until_staged()
            self._check()
            capture = self.capture = Capture(session, step, self._time_left)
        return capture

    def save(self, session: Any, prefix: str, step: int) -> None:
        capture = self.begin_pause(session, step)
        if capture is None:
            return
        capture.measures = self._ops.snapshot.take(session)
        capture.enter("staging")
        self.last_step, self.last_was_lost = step, False
        stage = functools.partial(self._stage, capture, prefix, self._writer.clock.time())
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
        staging, capture = self._staging, self.capture
        if capture and capture.phase != "snapshot":
            capture.awaited = True
        while staging and not is_done(staging, _POLL):
            self._check()
            self._writer.clock.check()
            if time.monotonic() >= give_up:
                return False
        return True

    def session_ending(self, idle_limit: float) -> None:
        """Gives the staging its last chance, for as long as it makes progress."""
        capture = self.capture
        if capture is None:
            return
        capture.awaited, capture.idle_limit = True, idle_limit
        began = time.monotonic()
        while self.capture is capture and capture.phase != "snapshot":
            progress = capture.last_progress
            if self._stager.waiting_for_room:
                progress = self._writer.last_progress()
            elif capture.phase == "syncing" or self._ops.route_name == "local":
                progress = time.monotonic()  # Our own disk is trusted as far as `supervise` allows.
            if self._must_stop() or time.monotonic() - max(began, progress) > idle_limit:
                capture.abandon(_SESSION_ENDED)
                return
            time.sleep(0.02)

    def session_ended(self) -> None:
        staging, capture = self._staging, self.capture
        wait = _POLL if self._must_stop() else _ABANDON_WAIT
        if capture and staging and not is_done(staging, wait):
            self._report_lost(capture, _SESSION_ENDED)
        self.capture = self._staging = None

    def give_up(self, reason: str) -> None:
        """Reports the snapshot in flight as lost, without waiting for anything."""
        capture = self.capture
        if capture:
            capture.abandon(reason)
            self._report_lost(capture, reason)

    def supervise(self) -> None:
        """Call every second or so. Reports a slow save, and gives it up at the deadline."""
        capture = self.capture
        if capture and self._stager.waiting_for_room:  # That wait has its own reports and limit.
            capture.note_progress()
        if capture is None or self.stuck or self._stager.waiting_for_room:
            self._watch = None
            return
        if self._watch is None or self._watch.capture is not capture:
            self._watch = SaveWatch(capture, self._ops.shards, self._silent_hosts, self._writer)
        try:
            self._watch.patience.check()
        except Stuck as error:
            self._writer.fail(CheckpointError(f"{error} Check that host, then restart the job."))
            capture.abandon("it was stuck")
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

    def _stage(self, capture: Capture, prefix: str, taken: float) -> None:
        def fill(draft: Draft) -> None:
            capture.enter("staging")
            self._ops.fill(draft, capture)
            capture.enter("syncing")

        yield_to_training()
        shards = self._ops.shards
        job = Job(
            prefix=prefix,
            step=capture.step,
            time=taken,
            shard_count=len(shards),
            tensor_bytes=sum(map(capture.size_of, shards)),
            other_bytes=self._ops.other_bytes,
            meta_graph=self._ops.meta_graph,
            fill=fill,
            check=capture.check,
        )
        try:
            self._stager.stage(job)
            self._losses_in_a_row = 0
        except SnapshotLost as reason:
            self._report_lost(capture, str(reason))
            self._losses_in_a_row += 1
            if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
                problem = f"{self._losses_in_a_row} snapshots in a row were lost: {reason}"
                self._writer.fail(CheckpointError(f"{problem}. Check that host, then restart."))
        except Exception as error:
            self._writer.fail(error)
            self._report_lost(capture, "the writer has stopped")
        finally:
            if self.capture is capture:
                self.capture = None

    def _report_lost(self, capture: Capture, reason: str) -> None:
        if capture.phase != "lost":
            capture.phase = "lost"
            if self.capture is capture:
                self.last_step, self.last_was_lost = None, True
            message = f"step {capture.step} was lost before it was staged: {reason}."
            self._writer.journal.tell("lost", message, step=capture.step)
