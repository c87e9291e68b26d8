"""Notices within seconds that the bucket is down, also while the job has nothing to send."""

from __future__ import annotations

import math

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.runtime.waiting import ticks
from tfckpt_hooks.storage.connection import Connection

_INTERVAL = 2.0
_ATTEMPTS = 5  # So that a storm in which most requests get through is no outage.
_RETRY_SECONDS = 0.1
_UNANSWERED_SECONDS = 5.0


class OutageWatch:
    def __init__(self, connection: Connection) -> None:
        self._store, self._clock = connection.single_attempts, connection.clock
        self._events = connection.events
        self._was_refused = False
        self._asked_at = math.inf

    @property
    def reads_fail(self) -> bool:
        """Whether the input may starve, as far as our own reads tell."""
        return self._was_refused or self._clock.monotonic() - self._asked_at >= _UNANSWERED_SECONDS

    @property
    def is_down(self) -> bool:
        """Whether reads or writes keep failing."""
        return self.reads_fail or self._events.failing_for() >= _UNANSWERED_SECONDS

    def run(self) -> None:
        for _ in ticks(self._clock, _INTERVAL):
            self._asked_at = self._clock.monotonic()
            self._was_refused = not any(self._try_to_read() for _ in range(_ATTEMPTS))
            self._asked_at = math.inf

    def _try_to_read(self) -> bool:
        try:
            self._store.stat(names.OWNER)
        except StoreError:
            self._clock.sleep(_RETRY_SECONDS)
            return False
        return True
