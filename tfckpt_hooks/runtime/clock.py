"""Time and threads, as one replaceable object, so that tests run the real code in virtual time."""

from __future__ import annotations

import math
import threading
import time
from typing import Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.thresholds import DEFAULT

POLL_SECONDS = 0.1  # For conditions that nobody announces with `wake`, such as free disk space.
_HURRIED_BACKOFF = 1.0


class Cancelled(CheckpointError):
    """The writer is shutting down, and abandons what it was waiting for."""


class Clock:
    def __init__(self, report_interval: float = DEFAULT.report_interval) -> None:
        self.report_interval = report_interval
        self.hurried = False
        self.exit_at = math.inf  # When the process must be gone.
        self._cancelled = threading.Event()
        self._woken = threading.Condition()
        self._wakes = 0

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def start_thread(self, name: str, target: Callable[[], object]) -> None:
        threading.Thread(target=target, name=f"tfckpt-{name}", daemon=True).start()

    def block(self, condition: Callable[[], object], seconds: float) -> bool:
        """Waits for the condition, and returns whether it came. Use it through `wait_until`."""
        give_up = self.monotonic() + seconds
        while True:
            wakes = self._wakes
            if condition():
                return True
            left = give_up - self.monotonic()
            if left <= 0:
                return False
            with self._woken:
                if wakes == self._wakes:
                    self._woken.wait(min(left, POLL_SECONDS))

    def wake(self) -> None:
        """Makes every waiting thread look at its condition now."""
        with self._woken:
            self._wakes += 1
            self._woken.notify_all()

    def sleep(self, seconds: float) -> None:
        """Raises Cancelled as soon as `cancel` is called."""
        if seconds > 0:
            self._cancelled.wait(seconds)
        self.check()

    def back_off(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Sleeps between attempts. After its first second, `hurry` or `until` cuts it short."""
        self.sleep(min(seconds, _HURRIED_BACKOFF))
        self.block(lambda: self.cancelled or self.hurried or until(), seconds - _HURRIED_BACKOFF)
        self.check()

    def time_left(self) -> float:
        return self.exit_at - self.monotonic()

    def hurry(self, time_left: float = math.inf) -> None:
        """Cuts backoffs short from now on, and notes when the process must be gone."""
        self.hurried, self.exit_at = True, min(self.exit_at, self.monotonic() + time_left)
        self.wake()

    def cancel(self) -> None:
        self._cancelled.set()
        self.wake()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled("The checkpoint writer was stopped.")
