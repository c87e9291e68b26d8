"""SIGTERM: note it, let training save at its next step, and be gone when the grace is over."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
from types import FrameType
from typing import Any, Callable

from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import join, start_thread

EXIT_STATUS = 128 + signal.SIGTERM
_UNWIND_SECONDS = 3.0
_STOP = b"\0"
_installed: list[SigtermHandler] = []


class SigtermHandler:
    """Python runs a handler only once `session.run` has returned, which may be never. So a
    thread also hears the signal, through the wake-up descriptor, and keeps the time."""

    def __init__(self, grace: float, clock: Clock, report_losses: Callable[[], None]) -> None:
        self.requested = False
        self._report_losses = report_losses
        self._exit_at = math.inf
        self._grace = grace
        self._clock = clock
        self._over = threading.Event()
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        self._watcher: threading.Thread | None = None
        if threading.current_thread() is not threading.main_thread():
            logger.warning("train() is not on the main thread, so SIGTERM will not save.")
        elif self._previous not in (signal.SIG_IGN, None):
            self._install()

    def time_left(self) -> float:
        """Infinite until SIGTERM comes."""
        return self._exit_at - self._clock.monotonic()

    def conclude(self) -> None:
        """Hands SIGTERM back. If one came, runs the earlier handler and exits."""
        self._over.set()
        if self._watcher is None:
            return
        with contextlib.suppress(ValueError):  # Not the main thread, so the handler must stay.
            self._uninstall()
            os.write(self._write_end, _STOP)
            join(self._watcher, 1)
            os.close(self._read_end)
            os.close(self._write_end)
        self._watcher = None
        if self.requested:
            self._report_losses()
            if callable(self._previous):
                with contextlib.suppress(SystemExit):  # It may say 0, and the job is not done.
                    self._previous(signal.SIGTERM, None)
            raise SystemExit(EXIT_STATUS)

    def _install(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        if self._previous_wakeup != -1:  # An event loop needs it more.
            signal.set_wakeup_fd(self._previous_wakeup)
        signal.signal(signal.SIGTERM, self._handle)
        _installed.append(self)
        self._watcher = start_thread("sigterm", self._watch)

    def _uninstall(self) -> None:
        signal.set_wakeup_fd(self._previous_wakeup)
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        _installed.remove(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._over.is_set():  # Reached through a later handler that chains to this one.
            if not callable(self._previous):
                raise SystemExit(EXIT_STATUS)
            self._previous(number, frame)
            return
        self.requested = True
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_end, bytes([number]))

    def _watch(self) -> None:
        while not self._over.is_set():
            heard = os.read(self._read_end, 64)
            # A handler installed after ours has taken the signal over, unless it calls ours.
            ours = self.requested or signal.getsignal(signal.SIGTERM) == self._handle
            if signal.SIGTERM in heard and ours:
                self._count_down()

    def _count_down(self) -> None:
        self.requested = True
        self._exit_at = self._clock.monotonic() + self._grace
        grace = format_seconds(self._grace)
        logger.warning("SIGTERM: saving at the next step, and exiting within %s.", grace)
        self._clock.hurry()
        if not self._over.wait(self._grace):
            self._clock.cancel()
            if not self._over.wait(_UNWIND_SECONDS):
                logger.error("SIGTERM: the training step did not end within %s. Exiting.", grace)
                try:
                    self._report_losses()
                finally:
                    os._exit(EXIT_STATUS)


def _forget_in_child() -> None:
    """Or terminating a forked data loader would tell the parent that *it* must stop."""
    for termination in reversed(list(_installed)):
        termination._uninstall()
        termination._watcher = None


os.register_at_fork(after_in_child=_forget_in_child)
