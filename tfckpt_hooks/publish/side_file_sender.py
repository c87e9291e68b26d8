"""The loops that move side files on, and what others may ask of them."""

from __future__ import annotations

import math
import threading
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.runtime.clock import Cancelled, Clock

_SEND_INTERVAL = 30.0
_SPOOL_INTERVAL = 10.0
_OWNER_CHECK_INTERVAL = 5.0
_LONGEST_WAIT = 300.0
_FLUSH_LIMIT = 3.0
_FREE_FLUSH_SECONDS = 0.1


class SideFileSender:
    """Between two sendings it calls `confirm_ownership`, so that a takeover is noticed soon."""

    def __init__(
        self,
        files: SideFiles,
        clock: Clock,
        confirm_ownership: Callable[[], None],
        has_failed: Callable[[], bool],
    ) -> None:
        self._files = files
        self._clock = clock
        self._confirm_ownership = confirm_ownership
        self._has_failed = has_failed
        self._due = threading.Event()
        self._no_flush_until = -math.inf

    def send(self, limit: float = 0) -> None:
        """Sends them now, and waits up to `limit` for that."""
        self._wait_while(lambda: self._files.has_unsent, min(limit, _LONGEST_WAIT))

    def flush(self, name: str) -> None:
        """For code that reads back what it wrote. Slow flushes get a tenth of the time at most."""
        started = self._clock.monotonic()
        if started >= self._no_flush_until and not self._clock.hurried:
            self._wait_while(lambda: self._files.is_unsent(name), _FLUSH_LIMIT)
            waited = self._clock.monotonic() - started
            self._no_flush_until = started + (10 * waited if waited > _FREE_FLUSH_SECONDS else 0)

    def wake(self) -> None:
        self._due.set()

    def run_sending(self) -> None:
        last_sent = -math.inf
        while not self._clock.cancelled:
            try:
                if self._due.is_set() or self._clock.monotonic() - last_sent >= _SEND_INTERVAL:
                    self._due.clear()
                    last_sent = self._clock.monotonic()
                    self._files.send()
                elif not self._due.wait(_OWNER_CHECK_INTERVAL):
                    self._confirm_ownership()
            except (Cancelled, WriterConflictError):
                raise
            except (CheckpointError, OSError) as error:
                logger.warning("Summaries are not sent yet: %s. Will try again.", error)
                self._clock.sleep(_OWNER_CHECK_INTERVAL)

    def run_spooling(self) -> None:
        """Apart from the sending, since a disk can hang as well as a bucket."""
        while True:
            self._clock.sleep(_SPOOL_INTERVAL)
            self._files.spool()

    def _wait_while(self, is_unsent: Callable[[], bool], limit: float) -> None:
        give_up = self._clock.monotonic() + limit
        self.wake()
        while is_unsent() and not self._has_failed() and self._clock.monotonic() < give_up:
            self.wake()
            self._clock.sleep(0.01)
