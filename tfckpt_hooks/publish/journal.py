"""Where everything that happens is told: to the log, and to whoever listens."""

from __future__ import annotations

import logging
import math
import threading
from typing import Any, Callable

from tfckpt_hooks.log import logger
from tfckpt_hooks.records import CheckpointEvent
from tfckpt_hooks.storage.clock import Clock

_LEVELS = {
    "retrying": logging.WARNING,
    "dropped": logging.WARNING,
    "lost": logging.WARNING,
    "set_aside": logging.WARNING,
    "failed": logging.ERROR,
}
_RETRY_REPORT_INTERVAL = 30.0


class Journal:
    def __init__(
        self, clock: Clock, listener: Callable[[CheckpointEvent], object] = lambda event: None
    ) -> None:
        self._clock = clock
        self._listener = listener
        self._lock = threading.Lock()
        self._retry_reported = -math.inf
        self.retries = 0
        self.on_retry: Callable[[], None] = lambda: None

    def tell(self, kind: str, message: str, **details: Any) -> None:
        logger.log(_LEVELS.get(kind, logging.INFO), "%s", message)
        self._listener(CheckpointEvent(kind, message, self._clock.time(), **details))

    def note_retry(self, error: Exception) -> None:
        """Counts every retry, but in a storm tells of only one now and then."""
        self.on_retry()
        with self._lock:
            self.retries += 1
            now = self._clock.monotonic()
            if now - self._retry_reported < _RETRY_REPORT_INTERVAL:
                return
            self._retry_reported = now
        self.tell("retrying", f"{error}. Retrying ({self.retries} so far).")
