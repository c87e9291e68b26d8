"""How far some work has come."""

from __future__ import annotations

import math
import threading

from tfckpt_hooks.runtime.clock import Clock


class Progress:
    """A count that threads add to."""

    def __init__(self, clock: Clock) -> None:
        self.done = 0
        self.last_advance = self._started = clock.monotonic()
        self.is_failing = False  # Bytes that are sent only to be refused are no progress.
        self._last_movement = -math.inf
        self._clock = clock
        self._lock = threading.Lock()

    @property
    def last_sign(self) -> float:
        return max(self.last_advance, self._last_movement)

    @property
    def speed(self) -> float:
        elapsed = self.last_advance - self._started
        return self.done / elapsed if elapsed > 0 else 0.0

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.done += amount
            self.last_advance = self._clock.monotonic()

    def note_movement(self) -> None:
        """Within a piece of work that is not done yet."""
        if not self.is_failing:
            self._last_movement = self._clock.monotonic()
