"""Time, as one replaceable object, so that a simulation can run the real code in virtual time."""

from __future__ import annotations

import threading
import time
from typing import Callable

from tfckpt_hooks.errors import CheckpointError

_HURRIED_BACKOFF = 1.0


class Cancelled(CheckpointError):
    """The writer is shutting down, and abandons what it was waiting for."""


class Clock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._hurried = False
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    @property
    def hurried(self) -> bool:
        return self._hurried

    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        """Raises Cancelled as soon as `cancel` is called."""
        if seconds > 0:
            with self._changed:
                self._changed.wait_for(lambda: self._cancelled, seconds)
        self.check()

    def back_off(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """A sleep between attempts. After its first second, `hurry` or `until` cuts it short."""
        self.sleep(min(seconds, _HURRIED_BACKOFF))
        with self._changed:
            self._changed.wait_for(
                lambda: self._cancelled or self._hurried or until(), seconds - _HURRIED_BACKOFF
            )
        self.check()

    def wake(self) -> None:
        """Makes every backoff ask its `until` again."""
        with self._changed:
            self._changed.notify_all()

    def hurry(self) -> None:
        """With seconds left to live, a minute's backoff would waste them."""
        with self._changed:
            self._hurried = True
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled("The checkpoint writer was stopped.")
