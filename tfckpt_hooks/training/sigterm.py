"""SIGTERM: note it, let training save at its next step, and be gone when the grace is over.

SIGHUP does the same, since at a shutdown systemd sends a login session both at once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import threading
from types import FrameType
from typing import Any, Callable, Iterator

from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import wait_until
from tfckpt_hooks.training.patches.teardown import prepare_exit

EXIT_STATUS = 128 + signal.SIGTERM
_UNWIND_SECONDS = 3.0
_STOP = b"\0"
_installed: list[SigtermHandler] = []


@dataclasses.dataclass(eq=False)
class SigtermHandler:
    """Hears SIGTERM, and ends the process when the grace is over.

    Python runs a handler only once `session.run` has returned, which may be never. So a thread also
    hears the signal, through the wake-up descriptor, and keeps the time.
    """

    _grace: float
    _clock: Clock
    _report_losses: Callable[[], None]
    _exit_now: Callable[[int], object] = os._exit
    _describe_stakes: Callable[[], str] = str

    def __post_init__(self) -> None:
        self.requested = False
        self.is_over = False
        self._name = signal.SIGTERM.name  # Of the first to come.
        self._previous: dict[int, Any] = {}
        self._deaf_until = -math.inf

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals inside the `with`. At its end it hands them back, and concludes."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.conclude)
            if threading.current_thread() is not threading.main_thread():
                logger.warning("train() is not on the main thread, so SIGTERM will not save.")
            else:
                self._install()
                undo.callback(self._stop_watching)
            yield

    def send(self) -> bool:
        """Sends this process SIGTERM if we are the ones to handle it, and returns whether."""
        is_ours = signal.getsignal(signal.SIGTERM) == self._handle
        if is_ours:
            os.kill(os.getpid(), signal.SIGTERM)
        return is_ours

    def count_down(self) -> None:
        """Waits for `conclude`, and forces the exit if the grace runs out first."""
        clock, grace = self._clock, format_seconds(self._grace)
        self.requested = True
        clock.hurry(self._grace)
        # The stakes come first, since the power may go before the grace is over.
        logger.warning(
            "%s: saving at the next step, and exiting within %s.%s",
            *(self._name, grace, self._describe_stakes()),
        )
        if not wait_until(clock, lambda: self.is_over, self._grace):
            clock.cancel()
            if not wait_until(clock, lambda: self.is_over, _UNWIND_SECONDS):
                logger.error("SIGTERM: the training step did not end within %s. Exiting.", grace)
                try:
                    self._report_losses()
                finally:
                    self._exit_now(EXIT_STATUS)

    def conclude(self) -> None:
        """Runs the earlier handler and exits, if SIGTERM came."""
        self._end()
        if self.requested:
            self._report_losses()
            earlier = self._previous.get(signal.SIGTERM)
            if callable(earlier):
                with contextlib.suppress(SystemExit):  # It may say 0, and the job is not done.
                    earlier(signal.SIGTERM, None)
            raise SystemExit(EXIT_STATUS)

    def _end(self) -> None:
        self.is_over = True
        self._clock.wake()

    def _install(self) -> None:
        for lingering in [handler for handler in reversed(_installed) if handler.is_over]:
            lingering._uninstall()
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        if self._previous_wakeup != -1:  # An event loop needs it more.
            signal.set_wakeup_fd(self._previous_wakeup)
        if signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle)
        # A user's handler for this one may mean something else, such as "read the config again".
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            self._previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._handle)
        _installed.append(self)
        self._watcher = in_background(self._clock, "sigterm", self._watch)

    def _uninstall(self) -> None:
        if not self.is_over:
            signal.set_wakeup_fd(self._previous_wakeup)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)
        _installed.remove(self)

    def _stop_watching(self) -> None:
        """Ends the watch. After a signal the handler stays, so that a second cuts no exit short."""
        self._end()
        if self.requested:
            self._deaf_until = self._clock.monotonic() + self._grace + _UNWIND_SECONDS
            prepare_exit(self._clock, self._deaf_until, list(self._previous))
        if self in _installed:
            with contextlib.suppress(ValueError):  # Not the main thread, so the handler must stay.
                signal.set_wakeup_fd(self._previous_wakeup)
                if not self.requested:
                    self._uninstall()
                os.write(self._write_end, _STOP)
                wait_until(self._clock, self._watcher.done, 1)
                os.close(self._read_end)
                os.close(self._write_end)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.is_over:
            self.requested = True
            with contextlib.suppress(BlockingIOError):
                os.write(self._write_end, bytes([number]))
        elif self._clock.monotonic() >= self._deaf_until:  # The program has gone on without us.
            if not callable(self._previous[number]):
                raise SystemExit(EXIT_STATUS)
            self._previous[number](number, frame)

    def _watch(self) -> None:
        while not self.is_over:
            for number in os.read(self._read_end, 64):
                # A handler installed after ours has taken the signal over, unless it calls ours.
                ours = number in self._previous and not self.is_over
                if ours and (self.requested or signal.getsignal(number) == self._handle):
                    self._name = signal.Signals(number).name
                    self.count_down()


def _forget_in_child() -> None:
    """Removes the handlers, or terminating a forked data loader would stop its parent too."""
    for handler in reversed(list(_installed)):
        handler._uninstall()


os.register_at_fork(after_in_child=_forget_in_child)
