"""One `train()` call under the listener: from recovery to the last commit."""

from __future__ import annotations

import atexit
import contextlib
import math
import sys
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, SettingError, StoreError, WriterConflictError
from tfckpt_hooks.events import (
    CheckpointStatus,
    EndCause,
    JobEnded,
    logger,
    make_visible,
)
from tfckpt_hooks.formats import records
from tfckpt_hooks.runtime.clock import Cancelled
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.training.doubled_slash import clear_doubled_slash, has_doubled_slash
from tfckpt_hooks.training.fit import require_fit
from tfckpt_hooks.training.hook import CheckpointHook
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.patches.restore_ops import reads_to_resume
from tfckpt_hooks.training.restoring import attempts
from tfckpt_hooks.training.routes.choice import choose_route, is_remote
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.training.sigterm import EXIT_STATUS
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS, brief, is_from_bucket
from tfckpt_hooks.training.wiring import Installed, build, install

_BRIEF_TIDYING = 2.0


class TrainingJob:
    """Starts and closes the parts that `wiring` builds. It alone orders a change of session."""

    def __init__(self, location: Location, settings: Settings) -> None:
        make_visible()
        require_restorable(location)
        self.location = location
        self.finished = self._failed = False
        self._installed: Installed | None = None  # It comes with the graph.
        self._settings, self._deadline = settings, settings.retry.deadline
        parts = self._parts = build(location, settings, self.wait, self._report_losses)
        self._connection, self._clock = parts.connection, parts.connection.clock
        self._background, self._publisher = parts.background, parts.background.publisher
        self._takeover, self._sigterm = parts.takeover, parts.sigterm
        self.progress, self.request_save = parts.progress, parts.requests.request
        attempts.warn_if_tensorflow_cannot_pay(settings.user_project)

        closing = self._closing = contextlib.ExitStack()
        closing.enter_context(parts.sigterm.installed())
        parts.callbacks.start()
        closing.callback(lambda: parts.callbacks.close(1 if self._is_hurried() else self._deadline))
        for part in (parts.staged_shards, parts.background, parts.connection, parts.journal):
            closing.callback(part.close)
        self._patches = closing.enter_context(contextlib.ExitStack())
        atexit.register(self._finish_at_exit)

    @property
    def hook(self) -> CheckpointHook | None:
        return self._installed.hook if self._installed else None

    def latest(self) -> tuple[str | None, int | None]:
        """Returns what TensorFlow would restore, and the global step in it if that is known."""
        if self._installed:
            self._installed.other_hooks.before_a_look_at_the_latest()
        return self._publisher.latest_path, self._publisher.latest_step

    def prepare(self, max_steps: int | None, doubled_slash: bool) -> bool:
        """Looks at the run before the graph is built. Returns whether there are steps to train.

        The run is taken over only if this cannot wait, so that a bad launch stops no healthy job.
        """
        self.progress.max_steps = max_steps
        preview, takeover = self._takeover.look(), self._takeover
        if doubled_slash or (preview.has_staged_steps and not takeover.is_beside_a_live_job):
            self._recover_early()
        if doubled_slash:
            clear_doubled_slash(self.location, self._background)
        step = self._publisher.latest_step
        if step is None or max_steps is None or step < max_steps:
            if takeover.continues:  # Or the run would count as finished while the graph is built.
                self._recover_early()
            return True
        if preview.needs_mending and not takeover.is_beside_a_live_job:
            self._recover_early()
        logger.info("Nothing to train: step %d is committed; max_steps is %d.", step, max_steps)
        return False

    def keep_trying(self, attempt: Callable[[], Any]) -> Any:
        return attempts.keep_trying(self._connection, attempt)

    def open_session(self, loop: TrainingLoop, create: Callable[[], Any]) -> Any:
        try:
            if self._installed:
                # First, or recovery would clear the stage under a save that is still going on.
                self._installed.sessions.close_and_pause()
                recovery = self._takeover.before_another_session(loop.basename)
                if self._sigterm.requested:
                    raise SystemExit(EXIT_STATUS)  # What could be saved is committed.
                if self._installed.hook.is_told_to_stop:
                    raise KeyboardInterrupt
            else:
                self._require_trainable(loop)
                may_try = loop.has_variables_of_its_own or not is_remote(loop.target)
                recovery = self._takeover.before_the_first_session(loop.basename, may_try)
            sessions = (self._installed or self._install(loop)).sessions
            with contextlib.closing(self._parts.staged_shards):
                return sessions.open(recovery, create)
        except PREEMPTION_ERRORS:
            raise  # TensorFlow comes straight back for another session.
        except BaseException:
            # If it is MonitoredSession's constructor that fails, no close follows.
            if not self.progress.has_begun:
                self.finish(failed=True)
            raise

    def close_session(self, close: Callable[[], None], failed: bool) -> None:
        try:
            close()
        except BaseException as error:
            self.finish(failed=True)
            if isinstance(error, PREEMPTION_ERRORS) and not failed:
                # TPUEstimator would swallow it, and return as if the last step were saved.
                raise CheckpointError(
                    f"A worker went away as training ended. The newest committed step is "
                    f"{self._publisher.committed_step}; start the job again to go on from it."
                ) from error
            raise
        self.finish(failed)

    def wait(self, timeout: float = math.inf) -> bool:
        """Waits until every step saved so far is committed, and returns whether it is."""
        give_up = self._clock.monotonic() + timeout
        saver = self._installed.saver if self._installed else None
        if self.finished:
            self._background.health.check()
            if saver:
                saver.require_finite()
            return not self._background.status().pending_steps
        staged = saver is None or saver.wait_until_staged(timeout)
        if not self._background.drain(timeout=give_up - self._clock.monotonic()):
            return False
        self._wait_for_tensorflow()
        if saver:
            saver.require_finite()
        return staged and not (saver and saver.last_was_lost)

    def status(self) -> CheckpointStatus:
        return self.progress.status()

    def finish(self, failed: bool) -> None:
        """Waits for the last commit, and closes every part. After a failure it keeps that error."""
        if self.finished:
            return
        atexit.unregister(self._finish_at_exit)
        self._failed = failed
        self.progress.begin("ending")
        with self._closing:
            self._closing.callback(setattr, self, "finished", True)
            cause = sys.exc_info()[1] if failed else None
            try:
                if failed:
                    self._salvage()
                else:
                    self._complete()
            except BaseException as error:
                failed, cause = True, cause or error
                raise
            finally:
                self._connection.events.publish(self._describe_end(failed, cause))

    def _describe_end(self, failed: bool, error: BaseException | None) -> JobEnded:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        error = self.progress.diverged or error  # It tells more than a NaN loss.
        is_signalled = self.hook.is_told_to_stop if self.hook else self._sigterm.requested
        if is_signalled or is_clean_exit or isinstance(error, KeyboardInterrupt):
            return JobEnded(records.STOPPED, None if is_clean_exit else "signal")
        if not failed:
            return JobEnded(records.FINISHED)
        cause: EndCause = "diverged" if self.progress.diverged else _cause_of(error)
        return JobEnded(records.FAILED, cause, brief(error) if error else "")

    def _require_trainable(self, loop: TrainingLoop) -> None:
        """Refuses a launch that is bound to fail, before its takeover stops a healthy job."""
        settings = self._settings
        choose_route(settings.route, loop.target, [], bool(self.location.bucket), settings.rate)
        if not self._takeover.is_done:  # A live job may have saved while the graph was built.
            self._takeover.look(loop.basename)
        if self._publisher.latest_path:
            path, reads = self._publisher.latest_path, reads_to_resume(loop.creator)
            require_fit(self._connection, path, reads)

    def _recover_early(self) -> None:
        self._takeover.recover_early()
        self._wait_for_tensorflow()

    def _install(self, loop: TrainingLoop) -> Installed:
        if has_doubled_slash(loop.save_dir):
            clear_doubled_slash(self.location, self._background)
        self._installed = self._patches.enter_context(install(self._parts, loop))
        return self._installed

    def _complete(self) -> None:
        self.wait()
        if self.hook and self._takeover.is_done and not self._sigterm.requested:
            self._background.make_latest_regular()
        self._clock.hurry()
        self._send_last_side_files(self._deadline)
        self._background.tidy_up(_BRIEF_TIDYING if self._sigterm.requested else None)

    def _salvage(self) -> None:
        grace = self._settings.shutdown_grace
        self._clock.hurry()
        if self._installed:
            self._installed.sessions.close()
        try:
            self._background.drain(grace)
            self._send_last_side_files(grace)
            self._background.tidy_up(_BRIEF_TIDYING)
            self._wait_for_tensorflow()
        except CheckpointError as error:
            if error is not self._background.health.failure and not isinstance(error, Cancelled):
                logger.warning("%s", error)

    def _is_hurried(self) -> bool:
        return self._failed or self._sigterm.requested

    def _wait_for_tensorflow(self) -> None:
        path = self._publisher.committed_path
        is_ours = self._takeover.is_done and self._publisher.latest_path == path
        if is_ours and not self._sigterm.requested:
            attempts.wait_until_tensorflow_sees(self._clock, self.location, path)

    def _send_last_side_files(self, limit: float) -> None:
        self._patches.close()  # Nothing adds to them after this.
        if self._installed:
            self._installed.status_summaries.record()
        if self._takeover.is_done:
            self._background.sender.send(limit)

    def _report_losses(self) -> None:
        """Logs what an exit after SIGTERM loses. Every other thread may be hanging."""
        if self._installed:
            self._installed.saver.give_up("the process is exiting")
            self.progress.report_unsaved_steps()
        if not self.finished:
            self._background.report_uncommitted()

    def _finish_at_exit(self) -> None:
        """Finishes a job whose MonitoredSession was never closed."""
        try:
            self.finish(failed=False)
        except CheckpointError as error:
            logger.error("%s", error)


def _cause_of(error: BaseException | None) -> EndCause:
    while error:
        if isinstance(error, tf.train.NanLossDuringTrainingError):
            return "diverged"
        if isinstance(error, WriterConflictError):
            return "taken_over"
        if isinstance(error, SettingError):
            return "refused"
        if isinstance(error, StoreError) or is_from_bucket(error):
            return "bucket"
        error = error.__cause__
    return "error"
