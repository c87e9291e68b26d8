"""Waits that speak up and have an end."""

from __future__ import annotations

from typing import Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock

REPORT_INTERVAL = 60.0


class Stuck(CheckpointError):
    """Something made no progress for as long as it was allowed."""


class Patience:
    """Times one wait. Call `check` as it goes on: it reports every minute, and raises at `limit`.

    `last_progress` moves the start of the limit; `describe` says what is being waited for.
    """

    def __init__(
        self,
        clock: Clock,
        limit: float,
        describe: Callable[[], str],
        last_progress: Callable[[], float] = lambda: float("-inf"),
    ) -> None:
        self._clock = clock
        self._limit = limit
        self._describe = describe
        self._last_progress = last_progress
        self._started = self._reported = clock.monotonic()

    def check(self) -> None:
        self._clock.check()
        now = self._clock.monotonic()
        idle = now - max(self._started, self._last_progress())
        if idle >= self._limit:
            raise Stuck(
                f"Gave up after {format_seconds(idle)} without progress: {self._describe()}."
            )
        if now - self._reported >= REPORT_INTERVAL:
            self._reported = now
            waited = format_seconds(now - self._started)
            logger.warning("Still waiting after %s: %s.", waited, self._describe())
