"""One `train()` call under the listener: from recovery to the last commit."""

from __future__ import annotations

import atexit
import contextlib
import math
import random
import time
from typing import Any, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import CheckpointStatus, logger, make_visible
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.publisher import Outlook, Resume
from tfckpt_hooks.runtime.clock import Cancelled
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.training.hook import CheckpointHook
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.rebuilds import Rebuilds
from tfckpt_hooks.training.restore import wait_until_tensorflow_sees, warn_if_tensorflow_cannot_pay
from tfckpt_hooks.training.settings import Options
from tfckpt_hooks.training.sigterm import SigtermHandler
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS

_BRIEF_TIDYING = 2.0


class TrainingJob:
    def __init__(self, location: Location, options: Options) -> None:
        make_visible()
        require_restorable(location)
        self.location = location
        self.writer = BackgroundPublisher(location, options.writer)
        warn_if_tensorflow_cannot_pay(self.writer)
        self.takeover: CheckpointHook | None = None
        self.finished = False
        self._options = options
        self._fresh: Resume | None = None  # A recovery that no session has used yet.
        self._termination = SigtermHandler(
            options.shutdown_grace, self.writer.clock, self._report_losses
        )
        self._rebuilds = Rebuilds(options.writer.retry, self.writer.clock, random.Random())
        atexit.register(self._finish_at_exit)

    def look(self) -> Outlook:
        """For `attach`, before there is a graph."""
        return self.writer.look()

    def recover(self) -> None:
        """Likewise, where that cannot wait."""
        if self._fresh is None:
            self._fresh = self.writer.recover(basename=None)
            self._wait_for_tensorflow()

    def open_session(self, loop: TrainingLoop, create: Callable[[], Any]) -> Any:
        try:
            if self.takeover:
                # First, or recovery would clear the stage under a save that is still going on.
                cause = self.takeover.close_session()
                self._rebuilds.pause(self.takeover.furthest_step, cause)
            resume, self._fresh = self._fresh, None
            if resume is None or self.writer.publisher.basename != loop.basename:
                resume = self.writer.recover(loop.basename)
            if self.takeover is None:
                self.takeover = CheckpointHook(
                    loop, self.writer, self._options, self._termination, self.wait
                )
            self.takeover.resume = resume
            return create()
        except PREEMPTION_ERRORS as error:
            self._rebuilds.note_cause(error)
            raise  # TensorFlow comes straight back for another session.
        except BaseException:
            # If it is MonitoredSession's constructor that fails, no close follows.
            if not (self.takeover and self.takeover.has_trained):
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
                    f"{self.writer.publisher.committed_step}; start the job again to go on from it."
                ) from error
            raise
        self.finish(failed)

    def wait(self, timeout: float = math.inf) -> bool:
        give_up = time.monotonic() + timeout
        if self.finished:
            self.writer.check()
            return not self.writer.backlog.steps
        staged = self.takeover is None or self.takeover.wait_until_staged(timeout)
        if not self.writer.drain(self.writer.settings.retry.deadline, give_up - time.monotonic()):
            return False
        self._wait_for_tensorflow()
        return staged and not (self.takeover and self.takeover.last_was_lost)

    def status(self) -> CheckpointStatus:
        return self.takeover.status() if self.takeover else self.writer.status()

    def finish(self, failed: bool) -> None:
        """Drains and lets go of everything. After a failure it keeps that failure's error."""
        if self.finished:
            return
        atexit.unregister(self._finish_at_exit)
        try:
            with contextlib.ExitStack() as last:
                last.callback(self._let_go, failed)
                if failed:
                    self._salvage()
                else:
                    self._complete()
        finally:
            self._termination.conclude()

    def _complete(self) -> None:
        deadline = self.writer.settings.retry.deadline
        self.wait()
        self.writer.clock.hurry()
        self._send_last_side_files(deadline)
        self.writer.tidy_up(_BRIEF_TIDYING if self._termination.requested else None)

    def _salvage(self) -> None:
        grace = self._options.shutdown_grace
        self.writer.clock.hurry()
        if self.takeover:
            self.takeover.close_session()
        try:
            self.writer.drain(grace)
            self._send_last_side_files(grace)
            self.writer.tidy_up(_BRIEF_TIDYING)
            self._wait_for_tensorflow()
        except CheckpointError as error:
            if error is not self.writer.failure and not isinstance(error, Cancelled):
                logger.warning("%s", error)

    def _wait_for_tensorflow(self) -> None:
        publisher = self.writer.publisher
        written = (
            publisher.run.ownership.run_id and publisher.latest_path == publisher.committed_path
        )
        if written and not self._termination.requested:
            wait_until_tensorflow_sees(self.location, publisher.committed_path)

    def _send_last_side_files(self, limit: float) -> None:
        if self.takeover:
            self.takeover.uninstall()  # Nothing adds to them after this.
            self.takeover.record_status()
        self.writer.sender.send(limit)

    def _let_go(self, failed: bool) -> None:
        self.finished = True
        try:
            if self.takeover:
                self.takeover.uninstall()
        finally:
            self.writer.close()
        hurried = failed or self._termination.requested
        self.writer.finish_callbacks(1 if hurried else self.writer.settings.retry.deadline)

    def _report_losses(self) -> None:
        """At an exit after SIGTERM. It may be called while every other thread hangs."""
        if self.takeover:
            self.takeover.report_unsaved_steps()
        if not self.finished:
            self.writer.report_uncommitted()

    def _finish_at_exit(self) -> None:
        """For a MonitoredSession that was never closed."""
        try:
            self.finish(failed=False)
        except CheckpointError as error:
            logger.error("%s", error)
