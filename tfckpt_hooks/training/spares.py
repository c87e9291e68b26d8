"""Keeps finished work in reach for when a step cannot end.

The input is in the bucket too. An outage starves it in the middle of a loop, when the weights
cannot be read, and TensorFlow then drops the session. Saving at that point is too late, and saving
after every loop too slow. So a *spare* snapshot is taken between loops, and is staged as a timed
checkpoint only if it comes to be needed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from typing import Any, Iterator

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.state import UnscheduledSave
from tfckpt_hooks.policy import schedule
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS, is_from_bucket
from tfckpt_hooks.training.tpu_loops import TpuLoops

# A step is overdue after so many seconds, but only if it has also taken thrice the usual time.
_OVERDUE_SECONDS, _OVERDUE_IN_AN_OUTAGE = 30.0, 2.0
_OVERDUE_AFTER_SIGTERM = 6.0  # Whatever the usual time. It is just over a loop's default length.
# The data's end, or a session that has gone and taken the spare along.
_NO_FAILURE_OF_THE_STEP = (tf.errors.OutOfRangeError, tf.errors.CancelledError, *PREEMPTION_ERRORS)
_NO_ACCIDENT = (*_NO_FAILURE_OF_THE_STEP, CheckpointError, tf.train.NanLossDuringTrainingError)


@dataclasses.dataclass(eq=False)
class Spares:
    """Takes and stages spares."""

    _job: JobParts
    _loop: TrainingLoop
    _graph: SnapshotGraph
    _saver: SnapshotSaver
    _is_on: bool
    _tpu_loops: TpuLoops | None

    def __post_init__(self) -> None:
        self._clock, self._bucket = self._job.connection.clock, self._job.connection.health
        self._progress = self._job.progress
        self._is_on_tpu = self._tpu_loops is not None
        self._is_doomed = False
        self._budget = schedule.SpareBudget(self._is_on_tpu)
        self._usual_seconds = self._longest_run = 0.0
        self._running_since = math.inf
        self._lock = threading.Lock()  # A spare is staged from another thread only during a run.

    def has_room(self) -> bool:
        """Tells whether the stage has room to spare for a timed checkpoint."""
        return self._job.background.queue.has_room_to_spare(self._graph.checkpoint_bytes)

    def after_step(self, session: Any) -> None:
        saver, now, is_down = self._saver, self._clock.monotonic(), self._bucket.is_down
        self._usual_seconds, self._longest_run = self._longest_run, 0.0
        if any(pipeline.has_failed for pipeline in self._graph.input_pipelines):
            self.require_sound_input(session)
        if not self._is_on or self._progress.current_step == saver.last_step:
            return
        if saver.is_saving and self._is_on_tpu and self._bucket.reads_fail and self.has_room():
            saver.wait_until_staged()  # The next loop may be the one that starves.
        # A starved loop cannot be fed again in its order, so such a job goes back to its spare.
        is_needed = self._graph.input_pipelines and self._tpu_loops and self._tpu_loops.is_last
        if not saver.is_saving and (is_needed or self._budget.is_due(now, is_down)):
            self._take(session)
        is_due = schedule.is_due_in_an_outage(now - saver.saved_at, saver.staging_seconds)
        if is_down and is_due and self.has_room():
            saver.stage_spare("the bucket is failing")

    @contextlib.contextmanager
    def around_a_run(self) -> Iterator[None]:
        """Watches a run of the training thread, whose error would end the session."""
        self._running_since = self._clock.monotonic()
        try:
            try:
                yield
            finally:
                seconds = self._clock.monotonic() - self._running_since
                self._longest_run = max(self._longest_run, seconds)
                with self._lock:
                    self._running_since = math.inf
        except tf.errors.OpError as error:
            if is_from_bucket(error):
                self.fall_back("the input has failed")
            elif not isinstance(error, _NO_FAILURE_OF_THE_STEP):
                self.fall_back("a step has failed")
            raise

    def note_closing(self, error: BaseException | None) -> None:
        """Begins to stage the spare if a hook's error is closing the session.

        The live weights would not do, since the hooks may have changed them only in part.
        """
        is_accident = isinstance(error, Exception) and not isinstance(error, _NO_ACCIDENT)
        if is_accident or (error and is_from_bucket(error)):
            self._saver.stage_spare("a hook has failed")

    def stage_if_overdue(self) -> None:
        """Stages the spare if the step stands still. Call it each second, from any thread."""
        patience = _OVERDUE_IN_AN_OUTAGE if self._bucket.is_down else _OVERDUE_SECONDS
        patience = max(patience, 3 * self._usual_seconds)
        if math.isfinite(self._clock.exit_at):
            patience = min(patience, _OVERDUE_AFTER_SIGTERM)
        with self._lock:
            if self._clock.monotonic() - self._running_since >= (
                0 if self._is_doomed else patience
            ):
                self._saver.stage_spare("training stands still")

    def note_fatal_feed_error(self) -> None:
        """Has the spare staged in the next run, as TPUEstimator will soon close the session."""
        self._is_doomed = True

    def fall_back(self, reason: str) -> None:
        """Stages the spare, and waits for that, since it is about to go with its session."""
        self._saver.stage_spare(reason)
        self._saver.wait_until_staged()

    def require_sound_input(self, session: Any) -> None:
        """Ends the session once the input is bound to fail, since no later step could be kept."""
        if any(pipeline.contains_an_error(session) for pipeline in self._graph.input_pipelines):
            self.fall_back("the input has failed")
            raise tf.errors.AbortedError(None, None, "The input could not read from its bucket.")

    def _take(self, session: Any) -> None:
        began, loop = self._clock.monotonic(), self._loop
        step, round_trip = int(session.run(loop.global_step)), self._clock.monotonic() - began
        self.require_sound_input(session)
        if not self._saver.is_saving and step != self._saver.last_step:
            unscheduled = UnscheduledSave(
                loop.last_regular_save(self._progress.first_step), timed=True
            )
            self._saver.take_spare(
                session, loop.prefix_of(step), step, unscheduled, loop.copy_to_masters
            )
        self._budget.note_pause(began, self._clock.monotonic(), round_trip)
