"""Sends the files of a run that bypass the Saver, such as event files and the graph."""

from __future__ import annotations

import math
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.appender import Appender
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.publish.spool import Spool
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import ticks, wait_until
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.appending import Composer
from tfckpt_hooks.storage.connection import Connection

_MEMORY_LIMIT = 2**30
_SEND_INTERVAL = 30.0
_SPOOL_INTERVAL = 10.0
_OWNER_CHECK_INTERVAL = 5.0
_LONGEST_WAIT = 300.0
_LAST_SPOOL_LIMIT = 30.0
_FLUSH_LIMIT = 3.0
_FREE_FLUSH_SECONDS = 0.1


class SideFiles(Appender):
    """The appender for a run that this job owns, with the stage as its spool."""

    def __init__(
        self,
        connection: Connection,
        stage: Stage,
        confirm_ownership: Callable[[], None],
        charge: Callable[[int, bool], bool] = lambda *_: True,
    ) -> None:
        location, spool = connection.location, Spool(stage, charge)
        composer = Composer(lambda: names.TEMP + new_id(connection.rng), bool(location.bucket))
        super().__init__(str(location), _MEMORY_LIMIT, spool, composer.extend, confirm_ownership)
        self._store, self.spool_folder = connection.store, stage.side

    def send(self) -> None:
        self.send_to(self._store)


class SideFileSender:
    """Sends side files every 30 s. In between it confirms ownership, to notice a takeover soon."""

    def __init__(
        self, files: SideFiles, clock: Clock, confirm_ownership: Callable[[], None], health: Health
    ) -> None:
        self.put, self.append, self.take_on_what_was_left = files.put, files.append, files.load
        self._files = files
        self._clock = clock
        self._confirm_ownership = confirm_ownership
        self._health = health
        self._due = self._no_flush_until = -math.inf

    def send(self, limit: float = 0) -> None:
        """Has all files sent now, and waits up to `limit` for that."""
        self._wait_while(lambda: self._files.has_unsent, min(limit, _LONGEST_WAIT))

    def flush(self, name: str) -> None:
        """Waits briefly for a file to be sent. Slow flushes get a tenth of the time at most."""
        started = self._clock.monotonic()
        if started >= self._no_flush_until and not self._clock.hurried:
            self._wait_while(lambda: self._files.is_unsent(name), _FLUSH_LIMIT)
            waited = self._clock.monotonic() - started
            self._no_flush_until = started + (10 * waited if waited > _FREE_FLUSH_SECONDS else 0)

    def leave_the_rest_in_the_stage(self) -> None:
        if self._files.has_unsent:
            spooling = in_background(self._clock, "spool", self._files.spool)
            wait_until(self._clock, spooling.done, _LAST_SPOOL_LIMIT)
            logger.warning(
                "Some summaries are still in %s, for the next start.", self._files.spool_folder
            )

    def run_sending(self) -> None:
        clock = self._clock
        while True:
            try:
                if wait_until(clock, self._is_due, _OWNER_CHECK_INTERVAL, clock.check):
                    self._due = clock.monotonic() + _SEND_INTERVAL
                    self._files.send()
                    clock.wake()
                else:
                    self._confirm_ownership()
            except (Cancelled, WriterConflictError):
                raise
            except (CheckpointError, OSError) as error:
                logger.warning("Summaries are not sent yet: %s. Will try again.", error)
                clock.sleep(_OWNER_CHECK_INTERVAL)

    def run_spooling(self) -> None:
        """Spools on a thread of its own, since a disk can hang as well as a bucket."""
        for _ in ticks(self._clock, _SPOOL_INTERVAL):
            self._files.spool()

    def _is_due(self) -> bool:
        return self._clock.monotonic() >= self._due

    def _wait_while(self, is_unsent: Callable[[], bool], limit: float) -> None:
        def ask() -> None:
            if self._due > -math.inf:
                self._due = -math.inf
                self._clock.wake()

        def is_over() -> object:
            return not is_unsent() or self._health.failure

        ask()
        wait_until(self._clock, is_over, limit, self._clock.check, ask)
