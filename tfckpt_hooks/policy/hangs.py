"""Measures how long a job's step has stood still, and learns how long it may."""

from __future__ import annotations

from typing import NamedTuple

LONG_PATIENCE = 1800.0  # For a launch, a restore, a compile or a save.
LEAST_PATIENCE = 180.0
_TIMES_THE_LONGEST_PAUSE = 10
_PAUSES_TO_LEARN_FROM = 3


class Pace(NamedTuple):
    """What a job's steps have taken so far. A pause is the time from one step to the next seen."""

    still_since: float
    step: int | None = None
    is_slow: bool = True  # This pause holds something that may take long.
    pauses: int = 0  # The others, which it learns from.
    longest_pause: float = 0.0

    @property
    def patience(self) -> float:
        """The time after which the present pause is a hang."""
        is_known = self.pauses >= _PAUSES_TO_LEARN_FROM and not self.is_slow
        least = LEAST_PATIENCE if is_known else LONG_PATIENCE
        return max(least, _TIMES_THE_LONGEST_PAUSE * self.longest_pause)

    def after(self, now: float, step: int | None, is_slow: bool, is_excused: bool) -> Pace:
        """Returns the pace after one more look. `step` is None until its session has trained one.

        A job `is_excused` while it evaluates or waits for the bucket. Its pause begins after that.
        """
        is_slow = is_slow or step is None
        if step is None or step == self.step:
            since = now if is_excused else self.still_since
            return self._replace(still_since=since, is_slow=self.is_slow or is_slow)
        if self.is_slow:
            return self._replace(still_since=now, step=step, is_slow=is_slow)
        longest = max(self.longest_pause, now - self.still_since)
        return Pace(now, step, is_slow, self.pauses + 1, longest)
