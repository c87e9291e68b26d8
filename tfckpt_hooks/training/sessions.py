"""A job's TensorFlow sessions, one after another."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.publish.recoverer import Recovery
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches import tpu
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.patches.other_savers import InputHook
from tfckpt_hooks.training.patches.session import SessionGuard
from tfckpt_hooks.training.rebuilds import Rebuilds
from tfckpt_hooks.training.restoring.attempts import read_patiently, require_step, restore
from tfckpt_hooks.training.routes.choice import is_remote
from tfckpt_hooks.training.run_watch import RollCall, RunWatch
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.spares import Spares
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS, is_from_bucket
from tfckpt_hooks.training.tpu_loops import TpuLoops


@dataclasses.dataclass(eq=False)
class Sessions:
    """Opens, guards and closes each session."""

    _job: JobParts
    _loop: TrainingLoop
    _graph: SnapshotGraph
    _saver: SnapshotSaver
    _spares: Spares
    _host_summaries: HostSummaries
    _tpu_loops: TpuLoops | None

    def __post_init__(self) -> None:
        self.is_on_tpu = self._tpu_loops is not None
        self._connection, self._progress = self._job.connection, self._job.progress
        self._clock, self._retry = self._connection.clock, self._connection.retry
        self._rebuilds = Rebuilds(self._connection)
        self._saves_input = bool(InputHook.among(self._loop.hooks))
        self._recovery = Recovery()
        self._guard: SessionGuard | None = None
        self._watch: RunWatch | None = None

    @property
    def dead_feed(self) -> Exception | None:
        return self._watch.dead_feed if self._watch else None

    def open(self, recovery: Recovery, create: Callable[[], Any]) -> Any:
        """Makes a session with TensorFlow's `create`, which calls `restore`, then the hooks."""
        self._recovery, self._watch = recovery, None
        try:
            return create()
        except PREEMPTION_ERRORS as error:
            self._rebuilds.note_cause(error)
            raise

    def restore(self, create: Callable[[str | None], Any]) -> Any:
        loop, clock, start, saver = self._loop, self._clock, self._recovery, self._saver
        remote, job = is_remote(loop.target), self._job
        with self._progress.doing("restore"):
            session = restore(
                job.connection,
                job.background.health,
                start.path,
                create,
                job.restorer,
                job.progress.has_begun,
            )
        if self._tpu_loops:
            self._tpu_loops.share_reads(session)
        silent_hosts = RollCall(clock, loop.addresses).silent_hosts if remote else list
        if remote or self.is_on_tpu:
            self._watch = RunWatch(silent_hosts, clock, self._retry.deadline)
        overwrites, limit = self._graph.is_overwritten_by, job.settings.shutdown_grace
        self._guard = SessionGuard(
            session, saver, self._spares, clock, limit, overwrites, self._watch, self._before_close
        )
        self._progress.current_step = self._progress.first_step = int(session.run(loop.global_step))
        require_step(start, self._progress.first_step, shared_workers=remote)
        saver.start_session(start.step, silent_hosts)
        if self._tpu_loops and start.last_regular is not None:
            self._tpu_loops.end_first_loop_as_if_unbroken(
                self._progress.first_step - start.last_regular
            )
        return session

    def restore_inputs(self, session: Any) -> None:
        first, furthest = self._progress.first_step, self._progress.furthest_step
        if furthest > first:
            logger.warning("Steps %d to %d are trained again.", first + 1, furthest)
        if furthest and not self._saves_input:
            logger.warning(
                "The new session goes on from step %d, but reads its data from the beginning "
                "again, as with stock TensorFlow. To have the data go on where it was, set T5's "
                "utils.run.checkpoint_input_pipeline=True, or add a CheckpointInputPipelineHook.",
                first,
            )
        for pipeline in self._graph.input_pipelines:
            pipeline.restore(session, first, self._connection, self._job.background.reader)

    def note_start(self, session: Any) -> None:
        """Notes that the session works, once every hook has started."""
        if self._saver.last_step == self._recovery.step:  # Nothing has been saved in it.
            self._saver.warm_up(session, self._progress.first_step)
        if self._recovery.last_regular is not None:
            self._loop.count_saves_from(self._recovery.last_regular)
        self._progress.has_begun = True
        self._progress.begin("training")

    def watched(self, task: Callable[[], Any]) -> Any:
        return self._watch.outlive(task, self._saver.is_saving_still) if self._watch else task()

    def wait_for_every_host(self) -> None:
        if self._watch:
            self._watch.wait_for_every_host()

    def handle_feed_error(self, feed: str, error: Exception, session: Any) -> bool:
        if self._guard is None or not self._guard.is_guarding(session):
            return True  # Closing its session is what ended the thread.
        if self._watch and isinstance(error, PREEMPTION_ERRORS):
            # A saved input must go on in its order, which only an earlier checkpoint can give.
            may_refill = feed == "infeed" and is_from_bucket(error) and not self._saves_input
            refill = functools.partial(self._refill, session) if may_refill else None
            self._watch.note_dead_feed(feed, error, refill)
        elif not isinstance(error, tf.errors.OutOfRangeError):
            self._spares.note_fatal_feed_error()
        return False

    def close(self) -> None:
        """Closes the session, which TensorFlow leaves open if a hook failed to start."""
        guard, self._guard = self._guard, None
        if guard:
            guard.close()

    def close_and_pause(self) -> None:
        self._progress.begin("startup")
        self.close()
        self._rebuilds.pause(self._progress.furthest_step, self.dead_feed)

    def _refill(self, session: Any) -> None:
        """Lets the starved loop end, since the weights cannot be read before that."""
        hooks, progress, guard = self._loop.hooks, self._progress, self._guard

        def is_wanted() -> bool:
            return self._guard is guard and progress.running_steps > 0

        feed = functools.partial(tpu.feed_from_the_beginning, hooks, session, is_wanted)
        read_patiently(self._connection, "read the training data", feed)

    def _before_close(self, session: Any) -> None:
        for other in tpu.heartbeat_sessions(self._loop.hooks):
            in_background(self._clock, "close", other.close)
        self._host_summaries.fetch_last(session)
