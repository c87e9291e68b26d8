"""Decides when to save, and raises the background's failures on the training thread."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import StepEnded, logger
from tfckpt_hooks.formats.state import UnscheduledSave
from tfckpt_hooks.policy.fallback import SLOWEST_SOUND_SPEED
from tfckpt_hooks.policy.schedule import AUTO_SAVE_SECONDS, SaveClock
from tfckpt_hooks.policy.units import AUTO
from tfckpt_hooks.training.ctrl_c import CtrlC
from tfckpt_hooks.training.other_hooks import OtherHooks
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.sessions import Sessions
from tfckpt_hooks.training.sigterm import EXIT_STATUS
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.spares import Spares
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries


@dataclasses.dataclass(eq=False)
class CheckpointHook(tf.train.SessionRunHook):  # type: ignore[misc]
    """Saves out of turn, and stops training for a signal or a failure. It is the last hook.

    It saves through the saver hook, so that mesh copies its slices first.
    """

    _job: JobParts
    _loop: TrainingLoop
    _graph: SnapshotGraph
    _saver: SnapshotSaver
    _spares: Spares
    _sessions: Sessions
    _host_summaries: HostSummaries
    _other_hooks: OtherHooks
    _ctrl_c: CtrlC
    _first_save: Callable[[Any, object], None] | None  # If it is put off until the input is ready.

    def __post_init__(self) -> None:
        self._progress, self._end_trial = self._job.progress, self._job.takeover.end_trial
        every = _save_interval(self._job.settings.save_every, self._loop, self._other_hooks)
        self._schedule = SaveClock(every)
        self._step_before_run = 0
        self._before_the_save = self._progress.activity
        self._announced_in: Any = None  # The session in which the saver hook is saving now.

    @property
    def is_told_to_stop(self) -> bool:
        return self._job.sigterm.requested or self._ctrl_c.was_pressed

    def after_create_session(self, session: Any, coord: object) -> None:
        self._sessions.restore_inputs(session)
        if self._first_save:
            self._first_save(session, coord)
        self._sessions.note_start(session)

    def end(self, session: Any) -> None:
        if self._ctrl_c.was_pressed:  # After the last step, or the program would go on.
            raise KeyboardInterrupt

    def before_run(self, run_context: Any) -> Any:
        self._step_before_run = self._progress.current_step  # A save may move that on.
        return tf.train.SessionRunArgs(self._loop.global_step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._end_trial()
        session, progress, read = run_context.session, self._progress, run_values.results
        # What came with the run was read before or after its increment. A TPU runs a whole loop.
        step = read + (read <= self._step_before_run)
        if self._sessions.is_on_tpu:
            step = session.run(self._loop.global_step)
        progress.current_step = max(progress.current_step, int(step))
        progress.furthest_step = max(progress.furthest_step, progress.current_step)
        self._job.connection.events.publish(StepEnded(progress.current_step))
        self._saver.require_finite()
        if not progress.may_save:
            if self._sessions.dead_feed:
                raise self._sessions.dead_feed
            return
        self._stop_if_failed(session)
        if self.is_told_to_stop:
            self.save(session)
            self._host_summaries.let_the_host_call_finish()
            self._ctrl_c.was_pressed = False
            raise SystemExit(EXIT_STATUS) if self._job.sigterm.requested else KeyboardInterrupt
        if not run_context.stop_requested and self._save_if_wanted(session):
            run_context.request_stop()
        self._host_summaries.fetch_if_due(session, self._saver.last_step)
        dead_feed = self._sessions.dead_feed
        if dead_feed and not run_context.stop_requested:
            self.save(session, timed=True)
            self._saver.wait_until_staged()
            raise dead_feed
        if not run_context.stop_requested:
            self._spares.after_step(session)

    def save(self, session: Any, timed: bool = False) -> bool:
        """Saves out of turn, unless this step is saved. Returns whether a listener says stop."""
        step = session.run(self._loop.global_step)
        if step == self._saver.last_step:
            return False
        self._spares.require_sound_input(session)
        self._saver.unscheduled = UnscheduledSave(
            self._loop.last_regular_save(self._progress.first_step), timed
        )
        try:
            return self._loop.save_now(session, step)
        finally:
            self._saver.unscheduled = None

    def save_and_stage(self, session: Any) -> None:
        """Saves, and waits until that is staged, since the session is about to go."""
        self.save(session)
        self._saver.wait_until_staged()

    def evaluate(self, stock: Callable[[], None]) -> None:
        if not self.is_told_to_stop:
            with self._progress.doing("evaluating"):
                self._other_hooks.read_after_commit("evaluate", stock)

    def before_save(self, session: Any, step: int) -> None:
        if step != self._saver.last_step:
            self._end_trial()
        self._announced_in, self._before_the_save = session, self._progress.activity
        self._progress.begin("saving")
        self._saver.begin_pause(session, int(step))

    def after_save(self) -> None:
        self._announced_in = None
        self._other_hooks.before_their_after_save()
        self._progress.begin(self._before_the_save)

    def after_last_save(self, session: Any, step: int) -> None:
        """Waits for the last commit, before the other listeners' `end`, which may read it."""
        self._progress.current_step = int(step)
        self._progress.begin("ending")
        self._host_summaries.fetch_last(session)  # Now, since closing the session has a time limit.
        if not self._job.wait_for_commit():
            self._loop.save_now(session, step)
            if not self._job.wait_for_commit():
                raise CheckpointError(
                    f"The last step, {step}, was lost before it was staged or committed; the log "
                    "says why. Start the job again to go on from the newest committed step."
                )

    def save_if_ours(
        self, session: Any, path: Any, global_step: Any, stock: Callable[[bool], str]
    ) -> str | None:
        """Stands in for `Saver.save`. Returns None to leave it to TensorFlow."""
        if global_step is None or not self._other_hooks.is_our_prefix(os.fsdecode(path)):
            return None
        step = int(session.run(global_step) if tf.is_tensor(global_step) else global_step)
        prefix = self._loop.prefix_of(step)
        is_direct = self._announced_in is not session and self._other_hooks.is_called_by_the_user()
        # Its weights may differ from those saved under this step, as after averaging.
        if is_direct and (
            step == self._saver.last_step or step != session.run(self._loop.global_step)
        ):
            return self._other_hooks.save_the_stock_way(prefix, stock)
        self._progress.current_step = max(self._progress.current_step, step)
        if self._announced_in is session:
            self._saver.save(session, prefix, step)
        else:
            # A direct call skips the listeners, and its caller may end the session next.
            self._end_trial()
            is_new = self._saver.begin_pause(session, step) is not None
            # Before the first step the masters are right, and the slices may not be filled yet.
            if is_new and step > self._progress.first_step:
                for mesh_listener in self._loop.mesh_listeners:
                    mesh_listener.before_save(session, step)
            self._saver.save(session, prefix, step)
            self._saver.wait_until_staged()
            self._other_hooks.after_direct_save()
        return self._other_hooks.path_of(prefix)

    def _save_if_wanted(self, session: Any) -> bool:
        if self._job.requests.take(lambda: int(session.run(self._loop.global_step))):
            return self.save(session)
        return self._is_time_to_save() and self.save(session, timed=True)

    def _is_time_to_save(self) -> bool:
        background, now = self._job.background, self._job.connection.clock.monotonic()
        slowest = self._graph.tensor_bytes / SLOWEST_SOUND_SPEED
        seconds = background.commits.commit_seconds or slowest
        return (
            self._schedule.is_due(now, self._saver.saved_at, seconds)
            # It must not push a regular checkpoint out of the stage, or make one wait.
            and (not background.queue.steps or self._spares.has_room())
            and not self._saver.is_saving  # It can wait, and so never pauses training for that.
        )

    def _stop_if_failed(self, session: Any) -> None:
        """Raises the background's failure. If only the bucket failed, it stages this step first."""
        try:
            self._job.background.health.check()
        except CheckpointError:
            if self._job.background.health.can_stage:
                with contextlib.suppress(CheckpointError, tf.errors.OpError):
                    self.save_and_stage(session)
            raise


def _save_interval(
    setting: float | str | None, loop: TrainingLoop, other_hooks: OtherHooks
) -> float | None:
    if setting != AUTO:
        return None if setting is None else float(setting)
    if (loop.save_seconds or math.inf) <= AUTO_SAVE_SECONDS:
        return None
    theirs = other_hooks.called_at_each_save()
    if not theirs:
        return AUTO_SAVE_SECONDS
    logger.warning(
        'save_every="auto" is off, since more saves would call %s more often. A lost machine costs '
        'all steps since the last regular save. If more calls do no harm, set save_every="10m".',
        ", ".join(theirs),
    )
    return None
