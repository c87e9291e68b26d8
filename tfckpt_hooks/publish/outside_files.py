"""Sends event files to a folder outside `model_dir`, for which there is no stage."""

from __future__ import annotations

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.publish.appender import Appender
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import ticks, wait_until
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import Store

_INTERVAL = 120.0
_LAST_RETRY_DELAY = 1.0
_CLOSE_LIMIT = 10.0


class OutsideFiles(Appender):
    """Makes one attempt every two minutes, on a thread of its own, and a few more at `close`."""

    def __init__(self, folder: str, connection: Connection) -> None:
        super().__init__(folder)
        self._connection, self._clock = connection, connection.clock
        self._problem: str | None = None
        self._closing = self._abandoned = False
        self._store: Store | None = None
        self._thread = in_background(self._clock, "outside-files", self._run)

    def close(self) -> None:
        self._closing = True
        self._clock.wake()
        wait_until(self._clock, self._thread.done, 0 if self._clock.cancelled else _CLOSE_LIMIT)
        self._abandoned = True
        if self.has_unsent:
            why = self._problem or "the folder is too slow"
            logger.warning("Summaries for %s not sent yet are dropped: %s.", self._folder, why)
        if self._store:
            self._store.close()

    def _run(self) -> None:
        for _ in ticks(self._clock, _INTERVAL, lambda: self._closing):
            self._try_to_send()
            self.spool()
        for _ in ticks(self._clock, _LAST_RETRY_DELAY, lambda: self._abandoned, at_once=True):
            self._try_to_send()
            if not self.has_unsent:
                return

    def _try_to_send(self) -> None:
        try:
            self._store = self._store or self._connection.open_unretried(self._folder)
            self.send_to(self._store)
            self._problem = None
        except CheckpointError as error:
            is_new, self._problem = self._problem is None, str(error).rstrip(".")
            if is_new:
                logger.warning("Summaries for %s wait in memory: %s.", self._folder, self._problem)
