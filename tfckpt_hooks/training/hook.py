"""Puts our save and restore in the place of TensorFlow's, in one training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import CheckpointStatus, logger
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.publisher import Resume
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.storage.location import folder_within
from tfckpt_hooks.training.doubled_slash import clear_doubled_slash, has_doubled_slash
from tfckpt_hooks.training.monitor import Monitor
from tfckpt_hooks.training.neighbours import Neighbours
from tfckpt_hooks.training.patches import loop as internals
from tfckpt_hooks.training.patches import summaries as bypasses
from tfckpt_hooks.training.patches import tpu
from tfckpt_hooks.training.patches.input_hook import InputHook
from tfckpt_hooks.training.patches.session import SessionGuard
from tfckpt_hooks.training.restore import require_step, restore
from tfckpt_hooks.training.roll_call import RollCall
from tfckpt_hooks.training.routes.choice import is_remote
from tfckpt_hooks.training.run_watch import RunWatch
from tfckpt_hooks.training.settings import Options
from tfckpt_hooks.training.sigterm import EXIT_STATUS, SigtermHandler
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS
from tfckpt_hooks.training.tpu_loops import TpuLoops


class CheckpointHook(tf.train.SessionRunHook):  # type: ignore[misc]
    """As the loop's last hook, it also raises the background's failures and acts on SIGTERM."""

    def __init__(
        self,
        loop: internals.TrainingLoop,
        writer: BackgroundPublisher,
        options: Options,
        termination: SigtermHandler,
        wait_for_commit: Callable[[], bool],
    ) -> None:
        self._loop = loop
        self._writer = writer
        self._options = options
        self._termination = termination
        self._wait_for_commit = wait_for_commit
        self._guard: SessionGuard | None = None
        self._step = self._first_step = self.furthest_step = 0
        self._first_save: Callable[[Any, object], None] | None = None
        self._in_hook = False
        self.resume = Resume(None, None)
        self.has_trained = False
        self._saver = loop.build_saver()
        self._stock_save = self._saver.save
        self._neighbours = Neighbours(loop, writer, options.after_save, wait_for_commit)
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._neighbours.in_step_with(self._saver))
            event_files = undo.enter_context(bypasses.staging_side_files(loop, writer))
            self._events = event_files.writer_for(loop.save_dir)
            if has_doubled_slash(loop.save_dir):
                clear_doubled_slash(writer)
            input_hooks = [
                hook
                for hook in InputHook.among(loop.hooks)
                if folder_within(writer.location, hook.folder) == ""
            ]
            self._ops = self._add_ops(input_hooks)
            with internals.free_of_context(), tf.name_scope("tfckpt/"):
                # Without a snapshot, a call on the saves' board would read every variable.
                board = self._ops.board if options.snapshot else Switchboard()
                self._host_summaries = HostSummaries(event_files, board, loop.hooks)
            self._saving = SnapshotSaver(writer, self._ops, termination.time_left)
            writer.committer.on_lost = self._saving.forget
            undo.enter_context(internals.overriding(self._saver, "save", self._save))
            undo.enter_context(loop.without_graph_files())
            if input_hooks:
                self._take_over_input(input_hooks, undo)
            self._tpu_loops = self._take_over_tpu(undo)
            undo.enter_context(loop.wrapping_restore(self._restore))
            undo.enter_context(loop.with_our_listener_first())
            undo.enter_context(loop.gating_evaluation(self._may_evaluate))
            undo.enter_context(loop.saving_at_graceful_shutdown(self._save_before_reset))
            undo.callback(Monitor(writer, self._saving, self.record_status).stop)
            undo.callback(self.close_session)
            loop.add_hook(self)
            self.uninstall = undo.pop_all().close

    def before_save(self, session: Any, step: int) -> None:
        self._in_hook = True
        self._saving.begin_pause(session, int(step))

    def after_save(self) -> None:
        self._in_hook = False
        self.record_status()
        self._neighbours.before_their_after_save()

    def after_last_save(self, session: Any, step: int) -> None:
        """Comes before the other listeners' `end`, which may read the last checkpoint."""
        self._step = int(step)
        if not self._wait_for_commit():
            self._loop.save_now(session, step)
            if not self._wait_for_commit():
                raise CheckpointError(
                    f"The last step, {step}, was lost before it was staged or committed; the log "
                    "says why. Start the job again to go on from the newest committed step."
                )

    @property
    def last_was_lost(self) -> bool:
        return self._saving.last_was_lost

    def wait_until_staged(self, timeout: float = math.inf) -> bool:
        """False if the time runs out, or the last snapshot was lost."""
        done = self._saving.wait_until_staged(timeout)
        self._writer.check()
        return done and not self._saving.last_was_lost

    def after_create_session(self, session: Any, coord: object) -> None:
        for pipeline in self._ops.input_pipelines:
            pipeline.restore(session, self._first_step, self._writer)
        if self._first_save:
            self._first_save(session, coord)
        if self.resume.step is not None and self._saving.last_step == self.resume.step:
            self._saving.warm_up(session, self.resume.step)
        self.has_trained = True

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._loop.global_step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        session = run_context.session
        # What came with the run was read before or after its increment. A TPU runs a whole loop.
        read = run_values.results
        step = (
            session.run(self._loop.global_step) if self._tpu_loops else read + (read <= self._step)
        )
        self._step = max(self._step, int(step))
        self.furthest_step = max(self.furthest_step, self._step)
        self._stop_if_failed(session)
        if self._termination.requested:
            self._save_current_step(session)
            raise SystemExit(EXIT_STATUS)
        self._host_summaries.fetch_if_due(session)
        dead_feed = self._guard and self._guard.watch and self._guard.watch.dead_feed
        if dead_feed and not run_context.stop_requested:
            self._save_before_reset(session)
            raise dead_feed

    def report_unsaved_steps(self) -> None:
        self._saving.give_up("the process is exiting")
        status = self._writer.status()
        staged = (staged.save.step for staged in self._writer.surviving_steps())
        safe = max(self._first_step, status.committed_step or 0, *staged)
        running = self._tpu_loops.running_steps if self._tpu_loops else 0
        if self._step > safe or running:
            unfinished = f" (the last {running} in a loop that had not ended)" if running else ""
            logger.error(
                "SIGTERM: steps %d to %d are lost%s. A restart goes on from step %d.",
                safe + 1,
                self._step + running,
                unfinished,
                safe,
            )

    def status(self) -> CheckpointStatus:
        snapshot, status = self._saving.snapshot, self._writer.status()
        safe_step = self._first_step if status.committed_step is None else status.committed_step
        pending = set(status.pending_steps)
        if snapshot and snapshot.step == self._saving.last_step != status.committed_step:
            pending.add(snapshot.step)
        return dataclasses.replace(
            status,
            pending_steps=tuple(sorted(pending)),
            steps_at_risk=max(0, self._step - safe_step),
            pause_seconds=self._saving.pause,
        )

    def record_status(self) -> None:
        self._events.add_status(self.status(), self._step)

    def _take_over_input(self, input_hooks: list[InputHook], undo: contextlib.ExitStack) -> None:
        for hook in input_hooks:
            undo.enter_context(hook.silenced())
        self._writer.publisher.cleaner.companion_basenames = [h.basename for h in input_hooks]
        # Put off until every hook has started, since one of them initialises the iterators.
        saver_hook = self._loop.saver_hook
        self._first_save = saver_hook.after_create_session
        undo.enter_context(internals.overriding(saver_hook, "after_create_session", lambda *_: 0))

    def _take_over_tpu(self, undo: contextlib.ExitStack) -> TpuLoops | None:
        tpu.intercept_feed_errors(self._loop.hooks, self._handle_feed_error)
        setter = tpu.LoopSetter.among(self._loop.hooks)
        if setter is None:
            return None
        loops = TpuLoops(
            self._loop, setter, self._options.max_loop_time, self._options.shutdown_grace
        )
        undo.enter_context(loops.installed())
        self._loop.add_hook(loops, first=True)
        return loops

    def _handle_feed_error(self, feed: str, error: Exception, session: Any) -> bool:
        guard = self._guard
        if guard is None or guard.session is not session or guard.closed:
            return True  # Closing its session is what ended the thread.
        if guard.watch and isinstance(error, PREEMPTION_ERRORS):
            guard.watch.note_dead_feed(feed, error)
        return False

    def _add_ops(self, input_hooks: list[InputHook]) -> SnapshotGraph:
        loop, writer, saver = self._loop, self._writer, self._saver
        meta_graph = None
        if self._options.save_graph and loop.saves_graph:
            # Before our ops are added, so that the stored graph is the stock one.
            meta_graph = bypasses.stage_graph(saver.export_meta_graph(), writer, self._events)
        ops = SnapshotGraph(loop, saver, input_hooks, self._options, writer, meta_graph)
        writer.backlog.require_room_for(ops.tensor_bytes + ops.other_bytes)
        writer.publisher.retention = Retention(
            saver.saver_def.max_to_keep, saver.saver_def.keep_checkpoint_every_n_hours * 3600
        )
        writer.sender.send()
        logger.info(
            "The staged checkpoint writer is active for %s: %s, stage %s.",
            writer.location,
            ops,
            writer.stage.folder,
        )
        return ops

    def _restore(self, create: Callable[[str | None], Any]) -> Any:
        writer, remote = self._writer, is_remote(self._loop.target)
        session = restore(writer, self.resume, create, self._ops.tensor_bytes, self.has_trained)
        if self._tpu_loops:
            self._tpu_loops.share_reads(session)
        silent_hosts = RollCall(self._loop.addresses).silent_hosts if remote else list
        deadline = writer.settings.retry.deadline
        self._guard = SessionGuard(
            session,
            self._saving,
            self._options.shutdown_grace,
            self._ops.masters.are_written_by,
            RunWatch(silent_hosts, writer.clock, deadline) if remote or self._tpu_loops else None,
            self._before_close,
        )
        self._step = self._first_step = int(session.run(self._loop.global_step))
        require_step(self.resume, self._step, shared_workers=remote)
        self._in_hook = False
        self._saving.start_session(self.resume.step, silent_hosts)
        return session

    def _before_close(self, session: Any) -> None:
        for other in tpu.heartbeat_sessions(self._loop.hooks):
            in_background("close", other.close)
        self._host_summaries.fetch_last(session)

    def close_session(self) -> Exception | None:
        """TensorFlow leaves it open if a hook failed to start. Returns a dead feed's error."""
        guard, self._guard = self._guard, None
        if guard:
            guard.close()
        return guard.watch.dead_feed if guard and guard.watch else None

    def _may_evaluate(self) -> bool:
        return not self._termination.requested and self._wait_for_commit()

    def _stop_if_failed(self, session: Any) -> None:
        """Where only the bucket has failed, the current step is staged first, for the restart."""
        try:
            self._writer.check()
        except CheckpointError:
            if self._writer.can_stage:
                with contextlib.suppress(CheckpointError, tf.errors.OpError):
                    self._save_before_reset(session)
            raise

    def _save_current_step(self, session: Any) -> None:
        step = session.run(self._loop.global_step)
        if step != self._saving.last_step:
            self._loop.save_now(session, step)

    def _save_before_reset(self, session: Any) -> None:
        self._save_current_step(session)
        self._saving.wait_until_staged()

    def _save(
        self, sess: Any, save_path: Any, global_step: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if global_step is None or not self._neighbours.is_our_prefix(os.fsdecode(save_path)):
            return self._stock_save(sess, save_path, global_step, *args, **kw)
        step = int(sess.run(global_step) if tf.is_tensor(global_step) else global_step)
        digits = 8 if internals.pads_step_number(self._saver) else 1
        prefix = f"{self._loop.basename}-{step:0{digits}d}"
        self._step = max(self._step, step)
        if self._in_hook:
            self._saving.save(sess, prefix, step)
        else:
            # A direct call skips the listeners, and its caller may end the session next.
            is_new = self._saving.begin_pause(sess, step) is not None
            # Before the first step the masters are right, and the slices may not be filled yet.
            if is_new and step > self._first_step:
                for mesh_listener in self._loop.mesh_listeners:
                    mesh_listener.before_save(sess, step)
            self._saving.save(sess, prefix, step)
            self._saving.wait_until_staged()
            self._neighbours.after_direct_save()
        return self._writer.store.url(prefix)
