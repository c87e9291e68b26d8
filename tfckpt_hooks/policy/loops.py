"""How many steps a TPU loop may have, given that a save can fall only between two loops."""

from __future__ import annotations

import collections
import math

_AUTO_SECONDS = 5.0  # A notice of 15 s then leaves 10 for the save.
_MOST_OVERHEAD = 0.01
_SHARE_OF_GRACE = 0.5  # The rest is for the save.
_HEADROOM = 0.8
_SINGLE_STEPS = 3
_GROWTH = 4  # The first steps may be fast only because the input has got ahead.


def is_too_long(seconds: float, shutdown_grace: float) -> bool:
    return 0 < shutdown_grace * _SHARE_OF_GRACE < seconds


def advised_time(shutdown_grace: float) -> float:
    return min(_AUTO_SECONDS, shutdown_grace * _SHARE_OF_GRACE * _HEADROOM) or _AUTO_SECONDS


def advised_steps(configured: int, step_seconds: float, shutdown_grace: float) -> int:
    """Returns a divisor of `configured`, so that loops still end wherever they do now."""
    most = min(configured, int(advised_time(shutdown_grace) / step_seconds))
    return next((steps for steps in range(most, 1, -1) if configured % steps == 0), 1)


class LoopPlanner:
    """Cuts loops to `limit` seconds. If it `may_lengthen`, only as far as that costs under 1%.

    It begins with loops of one step. Beside a longer loop, they tell a step's time from what
    every loop costs to start.
    """

    def __init__(self, limit: float, may_lengthen: bool) -> None:
        self._limit = limit
        self._may_lengthen = may_lengthen
        self._single_steps: collections.deque[float] = collections.deque(maxlen=_SINGLE_STEPS)
        self._gaps: collections.deque[float] = collections.deque(maxlen=16)
        self._step_seconds = self._start_seconds = 0.0
        self._last_long: tuple[int, float] | None = None  # Its steps and seconds.
        self._longest = self._loops_between_checks = 1
        self._loops_since_single = 0
        self._is_checking = False

    def note_loop(self, steps: int, seconds: float, gap: float) -> None:
        """Learns from a loop that did not compile, and from the gap before it."""
        self._gaps.append(gap)
        self._longest = max(self._longest, steps)
        if steps == 1:
            self._single_steps.append(seconds)
            self._loops_since_single = 0
        else:
            self._last_long = steps, seconds
            self._loops_since_single += 1
        if self._last_long and self._single_steps:
            single, (count, total) = min(self._single_steps), self._last_long
            self._start_seconds = max(0, min(single, (single * count - total) / (count - 1)))
            if self._is_checking:
                steps, seconds = count, total
        self._step_seconds = max(1e-6, (seconds - self._start_seconds) / steps)

    def next_steps(self, steps_left: int) -> int:
        """Returns the first of the equal loops that make up `steps_left`."""
        self._is_checking = False
        if steps_left <= 1 or len(self._single_steps) < _SINGLE_STEPS:
            return min(1, steps_left)
        fitting = int((self._limit * _HEADROOM - self._start_seconds) / self._step_seconds)
        count = math.ceil(steps_left / max(1, fitting))
        overhead = self._start_seconds + min(self._gaps)  # The longer gaps hold saves.
        affordable = max(
            1, int(_MOST_OVERHEAD * steps_left * self._step_seconds / (overhead or 1e-9))
        )
        if self._may_lengthen and affordable < count:
            # The single steps may have been slow only because the job was warming up.
            if self._loops_since_single >= self._loops_between_checks:
                self._loops_between_checks *= 2
                self._is_checking = True
                return 1
            count = affordable
        return min(math.ceil(steps_left / count), _GROWTH * self._longest)
