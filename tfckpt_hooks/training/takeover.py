"""Puts our save and restore in the place of TensorFlow's, in one training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.publisher import Resume
from tfckpt_hooks.publish.workers import in_background, is_done
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.records import CheckpointStatus
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.training import bypasses, internals
from tfckpt_hooks.training.graph_ops import GraphOps
from tfckpt_hooks.training.monitor import Monitor
from tfckpt_hooks.training.options import Options
from tfckpt_hooks.training.restore import require_step, restore
from tfckpt_hooks.training.route_choice import is_remote
from tfckpt_hooks.training.saving import Saving
from tfckpt_hooks.training.termination import EXIT_STATUS, Termination

_SESSION_CLOSE_LIMIT = 30.0


class Takeover(tf.train.SessionRunHook):  # type: ignore[misc]
    """As the loop's last hook, it also raises the background's failures and acts on SIGTERM."""

    def __init__(
        self, loop: internals.TrainingLoop, writer: Writer, options: Options, stop: Termination
    ) -> None:
        self._loop = loop
        self._writer = writer
        self._options = options
        self._termination = stop
        self._undo = contextlib.ExitStack()
        self._saving: Saving | None = None
        self._monitor: Monitor | None = None
        self._close_session: Callable[[], object] = lambda: None
        self._step = self._first_step = 0
        self._in_hook = False
        self.resume = Resume(None, None)
        self.has_trained = False
        self.broke_session = False

    def install(self, listener: object, may_evaluate: Callable[[], bool]) -> None:
        loop, writer, keep = self._loop, self._writer, self._undo.enter_context
        self._saver = saver = loop.build_saver()
        hours = saver.saver_def.keep_checkpoint_every_n_hours if saver.saver_def else 0
        writer.publisher.retention = Retention(
            saver.saver_def.max_to_keep if saver.saver_def else 0, hours * 3600
        )
        self._events = keep(bypasses.staging_side_files(loop, writer))
        meta_graph = None
        if self._options.save_graph and loop.saves_graph:
            # Before our ops are added, so that the stored graph is the stock one.
            meta_graph = bypasses.stage_graph(saver.export_meta_graph(), writer, self._events)
        bypasses.warn_of_other_writers(loop)
        ops = GraphOps(saver, loop.target, self._options, writer, meta_graph)
        writer.backlog.require_room_for(ops.tensor_bytes + ops.other_bytes)
        self._saving = Saving(writer, ops)

        self._stock_save = saver.save
        keep(internals.overriding(saver, "save", self._save))
        keep(loop.without_graph_files())
        keep(loop.wrapping_restore(self._restore))
        keep(loop.with_first_listener(listener))
        keep(loop.gating_evaluation(may_evaluate))
        loop.add_hook(self)
        self._monitor = Monitor(writer, self._saving, self.record_status, self._break_session)
        self._undo.callback(self._monitor.stop)
        writer.send_side_files()
        logger.info(
            'The staged checkpoint writer is active for %s: %s in %d shards, route "%s" (%s), '
            "stage %s.",
            writer.location,
            format_size(ops.tensor_bytes),
            len(ops.snapshot.shards),
            ops.route_name,
            ops.reason,
            writer.stage.folder,
        )

    def uninstall(self) -> None:
        self._close_session()
        self._undo.close()

    def note_unwinding(self) -> None:
        if self._monitor:
            self._monitor.unwinding.set()

    def before_save(self, session: Any, step: int) -> None:
        assert self._saving is not None
        self._in_hook = True
        self._saving.begin_pause(session, int(step))

    def after_save(self) -> None:
        self._in_hook = False
        self.record_status()

    def after_last_save(self, session: Any, step: int) -> None:
        """Comes before the other listeners' `end`, which may read the last checkpoint."""
        assert self._saving is not None
        self._step = int(step)
        self._saving.wait_until_staged(for_training=True)
        self._writer.check()
        if self._saving.last_step is None:
            self._loop.save_now(session, step)
            self._saving.wait_until_staged(for_training=True)
            self._writer.check()
        if self._saving.last_step is None:
            raise CheckpointError(
                f"The last step, {step}, was lost before it was staged; the log says why. Start "
                "the job again to go on from the newest committed step."
            )

    def wait_until_staged(self, timeout: float) -> bool:
        return not self._saving or self._saving.wait_until_staged(timeout, for_training=True)

    def after_create_session(self, session: Any, coord: object) -> None:
        self.has_trained = True

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._loop.global_step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        assert self._saving is not None
        self._step = max(self._step, int(run_values.results) + 1)
        self._writer.check()
        if self._termination.requested:
            step = run_context.session.run(self._loop.global_step)
            if step != self._saving.last_step:
                self._loop.save_now(run_context.session, step)
            raise SystemExit(EXIT_STATUS)

    def status(self) -> CheckpointStatus:
        capture = self._saving.capture if self._saving else None
        status = self._writer.status()
        pending = set(status.pending_steps)
        committed = status.committed_step
        if capture and capture.phase == "staging" and capture.step != committed:
            pending.add(capture.step)
        return dataclasses.replace(
            status,
            pending_steps=tuple(sorted(pending)),
            steps_at_risk=max(
                0, self._step - (self._first_step if committed is None else committed)
            ),
            pause_seconds=self._saving.pause if self._saving else 0.0,
        )

    def record_status(self) -> None:
        if self._saving:
            self._events.add_status(self.status(), self._step)

    def _restore(self, create: Callable[[str | None], Any]) -> Any:
        assert self._saving is not None
        self._close_session()  # TensorFlow leaves a session open if a hook failed to start in it.
        session = restore(self._writer, self.resume, create)
        self._watch_closing(session)
        self._step = self._first_step = int(session.run(self._loop.global_step))
        require_step(self.resume, self._step, shared_workers=is_remote(self._loop.target))
        self._saving.last_step = self.resume.step
        self._in_hook = False
        if self.resume.step is not None:
            self._saving.warm_up(session)
        return session

    def _watch_closing(self, session: Any) -> None:
        """A snapshot dies with its session, so closing waits for the staging."""
        saving, stock_close = self._saving, session.close
        assert saving is not None

        def close() -> None:
            if vars(session).pop("close", None):
                self._close_session = lambda: None
                saving.session_ending(self._options.shutdown_grace)
                # TensorFlow waits for a worker's write to the bucket, or for a frozen worker.
                if not is_done(in_background("close", stock_close), _SESSION_CLOSE_LIMIT):
                    logger.warning("The session is still closing; going on without it.")
                saving.session_ended()

        session.close = self._close_session = close

    def _break_session(self) -> None:
        self.broke_session = True
        in_background("break", self._close_session)

    def _save(
        self, sess: Any, save_path: Any, global_step: Any = None, *args: Any, **kw: Any
    ) -> Any:
        assert self._saving is not None
        if global_step is None or not self._is_our_prefix(os.fsdecode(save_path)):
            return self._stock_save(sess, save_path, global_step, *args, **kw)
        step = int(sess.run(global_step) if tf.is_tensor(global_step) else global_step)
        digits = 8 if internals.pads_step_number(self._saver) else 1
        prefix = f"{self._loop.basename}-{step:0{digits}d}"
        self._step = max(self._step, step)
        if self._in_hook:
            self._saving.save(sess, prefix, step)
        else:
            # TPUEstimator's graceful shutdown, which skips the listeners and then resets the pod.
            for mesh_listener in internals.named(
                self._loop.listeners, "MtfCheckpointSaverListener"
            ):
                mesh_listener.before_save(sess, step)
            self._saving.save(sess, prefix, step)
            self._saving.wait_until_staged(for_training=True)
        return self._writer.store.url(prefix)

    def _is_our_prefix(self, save_path: str) -> bool:
        folder, basename = os.path.split(save_path)
        try:
            here = parse_location(folder or ".") == self._writer.location
        except SettingError:
            return False
        return here and basename == self._loop.basename
