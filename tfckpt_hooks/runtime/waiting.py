"""The one way to wait, and the progress that a wait's limit counts from."""

from __future__ import annotations

import dataclasses
import math
import threading
from typing import Callable, Iterator

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock

LIMITED_ELSEWHERE = math.inf  # For a wait on work that gives up by itself.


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
        """Notes a sign of life within a piece of work that is not done yet."""
        if not self.is_failing:
            self._last_movement = self._clock.monotonic()


class Stuck(CheckpointError):
    """Something made no progress for as long as it was allowed."""


@dataclasses.dataclass(eq=False)
class StallLimit:
    """Times one long wait: `check` reports it every minute, and raises Stuck at the limit.

    The `seconds` count from `last_progress`. `describe` says what is being waited for.
    """

    _clock: Clock
    _seconds: float
    _describe: Callable[[], str]
    _last_progress: Callable[[], float] = lambda: -math.inf

    def __post_init__(self) -> None:
        self._started = self._reported = self._clock.monotonic()

    def next_check(self) -> float:
        return min(self._idle_since() + self._seconds, self._reported + self._clock.report_interval)

    def check(self) -> None:
        self._clock.check()
        now, idle_since = self._clock.monotonic(), self._idle_since()
        if now >= idle_since + self._seconds:
            idle = format_seconds(now - idle_since)
            raise Stuck(f"Gave up after {idle} without progress: {self._describe()}.")
        if now >= self._reported + self._clock.report_interval:
            self._reported = now
            waited = format_seconds(now - self._started)
            logger.warning("Still waiting after %s: %s.", waited, self._describe())

    def _idle_since(self) -> float:
        return max(self._started, self._last_progress())


def wait_until(
    clock: Clock,
    condition: Callable[[], object],
    limit: float | StallLimit,
    *checks: Callable[[], None],
) -> bool:
    """Returns False if a `limit` in seconds runs out. A StallLimit raises, also on `cancel`.

    While the `condition` is false, `checks` may raise to end the wait. Neither may itself wait.
    Whoever makes the condition true should call `clock.wake()`.
    """

    def is_over() -> bool:
        if condition():
            return True
        for check in checks:
            check()
        return False

    if not isinstance(limit, StallLimit):
        return clock.block(is_over, limit)
    checks += (clock.check,)
    while not clock.block(is_over, limit.next_check() - clock.monotonic()):
        limit.check()
    return True


def ticks(
    clock: Clock, seconds: float, stopped: Callable[[], object] = bool, at_once: bool = False
) -> Iterator[None]:
    """Yields after each wait of `seconds`, until `stopped` or the clock's `cancel`."""
    if at_once and not (clock.cancelled or stopped()):
        yield
    while not wait_until(clock, lambda: clock.cancelled or stopped(), seconds):
        yield
