"""Times the TPU's loops, and cuts them into pieces so that SIGTERM finds the end of one."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.policy import loops
from tfckpt_hooks.policy.units import AUTO, format_seconds, some_of
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches import tpu
from tfckpt_hooks.training.patches.cut_loops import LoopInputs, show_whole_loops
from tfckpt_hooks.training.patches.loop import TrainingLoop, adding_our_ops


class TpuLoops(tf.train.SessionRunHook):  # type: ignore[misc]
    """Sets each loop's length, as the first hook. A *whole* loop is one of TPUEstimator's."""

    def __init__(self, job: JobParts, loop: TrainingLoop, setter: tpu.LoopSetter) -> None:
        self._loop, self._setter = loop, setter
        self._progress, self._clock = job.progress, job.connection.clock
        self._max_loop_time, self._grace = job.settings.max_loop_time, job.settings.shutdown_grace
        self._occasional = tpu.fetched_now_and_then(self._loop.hooks)
        self._inputs = LoopInputs(self._setter.variable)
        self._planner = self._make_planner()
        self._warned = self._is_steered = False
        self._next_steps = self.first_step = 0
        self.steps_done = self._steps_left = 0  # Of the whole loop, before and after the next.
        self._done_of_first = 0  # Of that loop, by the job that saved in the middle of it.
        self.is_first = self.is_last = True  # Of the pieces of a whole loop, the running one.
        self._started = 0.0
        self._ended: float | None = None  # None until the session's first loop, which compiles.
        self._last_seconds = 0.0

    def install(self) -> None:
        with adding_our_ops():
            self._inputs.freeze_the_step()
        self._setter.decide_by(self._choose, self._loop.override)
        show_whole_loops(self._loop, self)
        self._loop.share_readiness_checks()
        self._loop.add_hook(self, first=True)

    def share_reads(self, session: Any) -> None:
        reads = [self._loop.global_step, tf.train.get_global_step(), self._setter.variable]
        tpu.share_reads(session, reads)

    def end_first_loop_as_if_unbroken(self, steps_since_save: int) -> None:
        self._done_of_first = steps_since_save % (self._setter.configured or 1)

    def note_steering(self, hook: str) -> None:
        """Stops cutting loops, since a resume within one could not repeat what that hook did."""
        self._is_steered = True
        if self._planner:
            self._planner = None
            logger.warning(
                "max_loop_time is off: %s feeds or changes something once for each loop, so a save "
                "within one could give other weights.",
                hook,
            )

    def after_create_session(self, session: Any, coord: object) -> None:
        self._steps_left, self._progress.running_steps, self._ended, self.is_last = 0, 0, None, True

    def before_run(self, run_context: Any) -> Any:
        self.is_first, self.is_last = self.is_last, self._steps_left == 0
        self.first_step = self._progress.current_step - self.steps_done
        self._progress.running_steps, self._started = self._next_steps, self._clock.monotonic()
        return tf.train.SessionRunArgs(self._occasional, self._inputs.feed(self.steps_done))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        steps, self._progress.running_steps = max(1, self._progress.running_steps), 0
        self._progress.may_save = self.is_last or not self._is_steered
        before, self._ended = self._ended, self._clock.monotonic()
        seconds = self._ended - self._started
        if before is not None:
            if self._planner:
                self._planner.note_loop(steps, seconds, self._started - before)
            # One loop may have waited for its input, or for a pass over the graph.
            self._warn_if_too_long(steps, min(seconds, self._last_seconds))
        self._last_seconds = seconds

    def _make_planner(self) -> loops.LoopPlanner | None:
        limit = self._max_loop_time
        if limit is None:
            return None
        if self._inputs.others:
            logger.warning(
                "max_loop_time is off: the graph computes %s once for each loop, so shorter loops "
                "would give other weights.",
                some_of(self._inputs.others, 3),
            )
            return None
        seconds = loops.advised_time(self._grace) if limit == AUTO else float(limit)
        return loops.LoopPlanner(seconds, may_lengthen=limit == AUTO)

    def _choose(self, stock: Callable[[], int]) -> int:
        if self._steps_left:
            left, self.steps_done = self._steps_left, self.steps_done + self._next_steps
        else:
            left, self.steps_done, self._done_of_first = stock(), self._done_of_first, 0
            if self._setter.configured:
                left = min(left, self._setter.configured - self.steps_done)
        self._next_steps = self._planner.next_steps(left) if self._planner else left
        # Loops that are given as a time end at no particular steps.
        self._steps_left = left - self._next_steps if self._setter.configured else 0
        return self._next_steps

    def _warn_if_too_long(self, steps: int, seconds: float) -> None:
        if self._warned or not loops.is_too_long(seconds, self._grace):
            return
        self._warned, step_seconds = True, seconds / steps
        remedy = f'Set max_loop_time="{loops.advised_time(self._grace):g}s"'
        if loops.is_too_long(step_seconds, self._grace):
            remedy = "Even one step is too long, so raise shutdown_grace if the machine allows"
        elif self._planner is None:
            configured = self._setter.configured or steps
            fitting = loops.advised_steps(configured, step_seconds, self._grace)
            either = "Set" if self._max_loop_time else f"{remedy}, or"
            remedy = f"{either} iterations_per_loop={fitting}"
        elif self._max_loop_time == AUTO:
            remedy = f"Shorter loops would cost over 1% of the throughput. {remedy} to have them"
        logger.warning(
            "A loop of %d steps takes %s. SIGTERM can save only between loops, and shutdown_grace "
            "is %s, so a preemption may cost several loops. %s.",
            *(steps, format_seconds(seconds), format_seconds(self._grace), remedy),
        )
