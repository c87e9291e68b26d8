"""Paces the new sessions that TensorFlow makes after a failure, and gives up at the deadline."""

from __future__ import annotations

import dataclasses

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.retry import next_delay
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.tf_errors import brief


class Rebuilds:
    """Counts sessions that fail. By itself TensorFlow makes more at once, and says little."""

    def __init__(self, connection: Connection) -> None:
        # The limit on attempts is for requests, not sessions.
        self._retry = dataclasses.replace(connection.retry, max_attempts=None)
        self._clock, self._rng = connection.clock, connection.rng
        self._cause: Exception | None = None
        self._furthest_step = -1
        self._failures = 0
        self._failing_since = 0.0

    def note_cause(self, error: Exception) -> None:
        self._cause = error

    def pause(self, furthest_step: int, cause: Exception | None) -> None:
        """Waits before a new session, if the last got no further than any before it."""
        cause, self._cause = self._cause or cause, None
        now = self._clock.monotonic()
        if furthest_step > self._furthest_step:
            self._furthest_step, self._failures, self._failing_since = furthest_step, 0, now
            return
        self._failures += 1
        delay = next_delay(self._retry, self._failures, now - self._failing_since, self._rng)
        why = brief(cause).rstrip(".") if cause else "TensorFlow's log has the cause"
        problem = f"{self._failures + 1} sessions in a row have failed without progress ({why})"
        if delay is None:
            spent = format_seconds(now - self._failing_since)
            raise CheckpointError(
                f"Gave up after {spent}: {problem}. Mend that, then restart the job."
            ) from cause
        logger.warning("%s. Making another in %s.", problem, format_seconds(delay))
        self._clock.back_off(delay)
