"""Puts our save and restore in the place of TensorFlow's, in one training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.publish.publisher import Resume
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.records import CheckpointStatus
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.training import bypasses, internals
from tfckpt_hooks.training.doubled_slash import clear_doubled_slash, has_doubled_slash
from tfckpt_hooks.training.graph_ops import GraphOps
from tfckpt_hooks.training.monitor import Monitor
from tfckpt_hooks.training.options import Options
from tfckpt_hooks.training.restore import require_step, restore
from tfckpt_hooks.training.route_choice import is_remote
from tfckpt_hooks.training.saving import Saving
from tfckpt_hooks.training.session_guard import SessionGuard
from tfckpt_hooks.training.termination import EXIT_STATUS, Termination


class Takeover(tf.train.SessionRunHook):  # type: ignore[misc]
    """As the loop's last hook, it also raises the background's failures and acts on SIGTERM."""

    def __init__(
        self,
        loop: internals.TrainingLoop,
        writer: Writer,
        options: Options,
        termination: Termination,
        may_evaluate: Callable[[], bool],
    ) -> None:
        self._loop = loop
        self._writer = writer
        self._options = options
        self._termination = termination
        self._guard: SessionGuard | None = None
        self._step = self._first_step = 0
        self._in_hook = False
        self.resume = Resume(None, None)
        self.has_trained = False
        self._saver = loop.build_saver()
        self._stock_save = self._saver.save
        with contextlib.ExitStack() as undo:
            self._events = undo.enter_context(bypasses.staging_side_files(loop, writer))
            if has_doubled_slash(loop.save_dir):
                clear_doubled_slash(writer)
            self._ops = self._add_ops()
            self._saving = Saving(writer, self._ops)
            undo.enter_context(internals.overriding(self._saver, "save", self._save))
            undo.enter_context(loop.without_graph_files())
            undo.enter_context(loop.wrapping_restore(self._restore))
            undo.enter_context(loop.with_our_listener_first())
            undo.enter_context(loop.gating_evaluation(may_evaluate))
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

    def after_last_save(self, session: Any, step: int) -> None:
        """Comes before the other listeners' `end`, which may read the last checkpoint."""
        self._step = int(step)
        if not self.wait_until_staged():
            self._loop.save_now(session, step)
        if not self.wait_until_staged():
            raise CheckpointError(
                f"The last step, {step}, was lost before it was staged; the log says why. Start "
                "the job again to go on from the newest committed step."
            )

    def wait_until_staged(self, timeout: float = math.inf) -> bool:
        """False if the time runs out, or the last snapshot was lost."""
        done = self._saving.wait_until_staged(timeout)
        self._writer.check()
        return done and not self._saving.last_was_lost

    def after_create_session(self, session: Any, coord: object) -> None:
        self.has_trained = True

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._loop.global_step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._step = max(self._step, int(run_values.results) + 1)
        self._writer.check()
        if self._termination.requested:
            self._save_current_step(run_context.session)
            raise SystemExit(EXIT_STATUS)

    def status(self) -> CheckpointStatus:
        capture, status = self._saving.capture, self._writer.status()
        safe_step = self._first_step if status.committed_step is None else status.committed_step
        pending = set(status.pending_steps)
        if capture and capture.step == self._saving.last_step != status.committed_step:
            pending.add(capture.step)
        return dataclasses.replace(
            status,
            pending_steps=tuple(sorted(pending)),
            steps_at_risk=max(0, self._step - safe_step),
            pause_seconds=self._saving.pause,
        )

    def record_status(self) -> None:
        self._events.add_status(self.status(), self._step)

    def _add_ops(self) -> GraphOps:
        loop, writer, saver = self._loop, self._writer, self._saver
        meta_graph = None
        if self._options.save_graph and loop.saves_graph:
            # Before our ops are added, so that the stored graph is the stock one.
            meta_graph = bypasses.stage_graph(saver.export_meta_graph(), writer, self._events)
        bypasses.warn_of_other_writers(loop)
        ops = GraphOps(saver, loop.target, self._options, writer, meta_graph)
        writer.backlog.require_room_for(ops.tensor_bytes + ops.other_bytes)
        writer.publisher.retention = Retention(
            saver.saver_def.max_to_keep, saver.saver_def.keep_checkpoint_every_n_hours * 3600
        )
        writer.send_side_files()
        logger.info(
            "The staged checkpoint writer is active for %s: %s, stage %s.",
            writer.location,
            ops,
            writer.stage.folder,
        )
        return ops

    def _restore(self, create: Callable[[str | None], Any]) -> Any:
        self.close_session()  # TensorFlow leaves a session open if a hook failed to start in it.
        session = restore(self._writer, self.resume, create, self._ops.tensor_bytes)
        remote = is_remote(self._loop.target)
        self._guard = SessionGuard(session, self._saving, self._options.shutdown_grace, remote)
        self._step = self._first_step = int(session.run(self._loop.global_step))
        require_step(self.resume, self._step, shared_workers=remote)
        self._in_hook = False
        self._saving.start_session(session, self.resume.step)
        return session

    def close_session(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.close()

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
        if global_step is None or not self._is_our_prefix(os.fsdecode(save_path)):
            return self._stock_save(sess, save_path, global_step, *args, **kw)
        step = int(sess.run(global_step) if tf.is_tensor(global_step) else global_step)
        digits = 8 if internals.pads_step_number(self._saver) else 1
        prefix = f"{self._loop.basename}-{step:0{digits}d}"
        self._step = max(self._step, step)
        if self._in_hook:
            self._saving.save(sess, prefix, step)
        else:
            # A direct call skips the listeners, and its caller may end the session next.
            self._saving.begin_pause(sess, step)
            for mesh_listener in self._loop.mesh_listeners:
                mesh_listener.before_save(sess, step)
            self._saving.save(sess, prefix, step)
            self._saving.wait_until_staged()
        return self._writer.store.url(prefix)

    def _is_our_prefix(self, save_path: str) -> bool:
        folder, basename = os.path.split(save_path)
        try:
            here = parse_location(folder or ".") == self._writer.location
        except SettingError:
            return False
        return here and basename == self._loop.basename
