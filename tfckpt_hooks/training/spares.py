"""Keeps finished work in reach for when a step cannot end.

The input is in the bucket too. An outage starves it in the middle of a loop, when the weights
cannot be read, and TensorFlow then drops the session. Saving at that point is too late, and saving
after every loop too slow. So a *spare* snapshot is taken between loops, and is staged as a timed
checkpoint only if it comes to be needed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable

from tfckpt_hooks.formats.state import Extra
from tfckpt_hooks.policy import schedule
from tfckpt_hooks.publish.outage import OutageWatch
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.status import Steps
from tfckpt_hooks.training.tf_errors import is_from_bucket

# A step is overdue after so many seconds, but only if it has also taken thrice the usual time.
_OVERDUE_SECONDS, _OVERDUE_IN_AN_OUTAGE = 30.0, 2.0
_OVERDUE_AFTER_SIGTERM = 6.0  # Whatever the usual time. It is just over a loop's default length.


@dataclasses.dataclass(eq=False)
class Spares:
    """`has_room()` says whether the stage could take another checkpoint now."""

    _loop: TrainingLoop
    _graph: SnapshotGraph
    _saver: SnapshotSaver
    _steps: Steps
    _outage: OutageWatch
    _clock: Clock
    _has_room: Callable[[], bool]
    _is_on_tpu: bool

    def __post_init__(self) -> None:
        # A listener may change what is saved, and must not be called more often than by stock.
        self._is_on = self._graph.copies and not self._loop.prepares_saves
        self._budget = schedule.SpareBudget(self._is_on_tpu)
        self._usual_seconds = 0.0
        self._stepped_at = math.inf

    def after_step(self, session: Any) -> None:
        saver, now, is_down = self._saver, self._clock.monotonic(), self._outage.is_down
        self._usual_seconds, self._stepped_at = now - self._stepped_at, now
        if not self._is_on or self._steps.current == saver.last_step:
            return
        if saver.is_saving and self._is_on_tpu and self._outage.reads_fail and self._has_room():
            saver.wait_until_staged()  # The next loop may be the one that starves.
        if not saver.is_saving and self._budget.is_due(now, is_down):
            self._take(session)
        is_due = schedule.is_due_in_an_outage(now - saver.saved_at, saver.staging_seconds)
        if is_down and is_due and self._has_room():
            saver.stage_spare("the bucket is failing")

    def while_running(self, seconds: float) -> None:
        """Call now and then during a run on the training thread. It does not wait."""
        patience = _OVERDUE_IN_AN_OUTAGE if self._outage.is_down else _OVERDUE_SECONDS
        patience = max(patience, 3 * self._usual_seconds)
        if math.isfinite(self._clock.exit_at):
            patience = min(patience, _OVERDUE_AFTER_SIGTERM)
        if seconds >= patience:
            self._saver.stage_spare("training stands still")

    def after_error(self, error: Exception) -> None:
        """Call before the error ends the session, which would take the snapshot along."""
        if is_from_bucket(error):
            self._saver.stage_spare("the input has failed")
            self._saver.wait_until_staged()

    def _take(self, session: Any) -> None:
        began, loop = self._clock.monotonic(), self._loop
        step, round_trip = int(session.run(loop.global_step)), self._clock.monotonic() - began
        is_sound = not any(one.holds_an_error(session) for one in self._graph.input_pipelines)
        if is_sound and not self._saver.is_saving and step != self._saver.last_step:
            extra = Extra(loop.last_regular_save(self._steps.first), timed=True)
            self._saver.take_spare(session, loop.prefix_of(step), step, extra, loop.copy_to_masters)
        self._budget.note_pause(began, self._clock.monotonic(), round_trip)
