"""A reader's hold keeps a checkpoint from deletion. It is an object that the reader rewrites."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Iterable, Iterator

from tfckpt_hooks.errors import PreconditionFailed, RetriesExhausted, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import new_id, update
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, delete_all

LAPSE_SECONDS = 600.0
RETRY_SECONDS = 5.0
_RENEW_SECONDS = 60.0
_LONGEST_GAP = 90.0  # Between two looks at the holds. A longer one may hide an outage.
_AT_ONCE = 8


@contextlib.contextmanager
def holding(
    connection: Connection, prefixes: Iterable[str], in_any_run: bool = False
) -> Iterator[bool]:
    """Holds those checkpoints, and yields whether it could. Without write access it goes on.

    Unless `in_any_run`, it writes nothing to a folder where no job of ours has run.
    """
    holder = _Holder(connection, prefixes, in_any_run)
    try:
        holder.renew_if_due()
        with repeating(connection.clock, "hold", RETRY_SECONDS, holder.renew_if_due, _ignore):
            yield bool(holder.written)
    finally:
        with contextlib.suppress(StoreError, Cancelled):  # They lapse by themselves.
            holder.release()


def in_use(reader: RunReader) -> set[str]:
    """Returns the checkpoints whose holds have not lapsed."""
    return {names.checkpoint_of(hold.name) for hold, lapsed in _holds(reader) if not lapsed}


class HoldWatch:
    """Tells whoever deletes which readers are dead.

    Age alone cannot: after a long outage a living reader's hold has lapsed too. So a hold counts
    until it has also been watched for `seconds`, while the bucket worked, and was not renewed.
    """

    def __init__(self, reader: RunReader, clock: Clock, seconds: float) -> None:
        self.in_doubt: set[str] = set()  # As of the last look: those with only a lapsed hold.
        self._reader = reader
        self._clock = clock
        self._seconds = seconds
        self._first_seen: dict[ObjectInfo, float] = {}
        self._last_look = -math.inf

    def look(self) -> set[str]:
        """Returns the checkpoints that someone may still be reading."""
        holds, now = _holds(self._reader), self._clock.monotonic()
        earlier = self._first_seen if now - self._last_look <= _LONGEST_GAP else {}
        self._first_seen, self._last_look = {h: earlier.get(h, now) for h, _ in holds}, now
        live = {names.checkpoint_of(hold.name) for hold, lapsed in holds if not lapsed}
        recent = (hold for hold, since in self._first_seen.items() if now - since < self._seconds)
        self.in_doubt = {names.checkpoint_of(hold.name) for hold in recent} - live
        return live | self.in_doubt

    def on(self, prefix: str) -> list[ObjectInfo]:
        """Returns that checkpoint's holds, as of the last look."""
        return [hold for hold in self._first_seen if names.checkpoint_of(hold.name) == prefix]


class _Holder:
    def __init__(self, connection: Connection, prefixes: Iterable[str], in_any_run: bool) -> None:
        reader_id = new_id(connection.rng)
        self.written: dict[str, ObjectInfo | None] = {}
        self._names = [f"{names.HOLDS}{prefix}@{reader_id}" for prefix in prefixes]
        self._store, self._clock = connection.brief_store, connection.clock
        # Not the connection's, where a download has queued hours of work.
        self._pool = ThreadPool(self._clock, _AT_ONCE if len(self._names) > 1 else 0, "hold")
        self._is_heeded = in_any_run
        self._was_refused = False
        self._due = -math.inf

    def renew_if_due(self) -> None:
        began = self._clock.monotonic()
        if began < self._due or not self._names:
            return
        try:
            self._is_heeded = self._is_heeded or self._store.stat(names.OWNER) is not None
            if self._is_heeded:
                self._pool.run_all(functools.partial(self._write, name) for name in self._names)
        except (RetriesExhausted, PreconditionFailed):
            return  # It stays due.
        except StoreError as error:
            if not self._was_refused:
                logger.info("Reading on without a hold against deletion: %s.", error)
            self._was_refused = True
        self._due = began + _RENEW_SECONDS

    def release(self) -> None:
        delete_all(self._store, self._pool, filter(None, list(self.written.values())))

    def _write(self, name: str) -> None:
        self.written[name] = update(self._store, name, lambda old: records.encode())


def _holds(reader: RunReader) -> list[tuple[ObjectInfo, bool]]:
    """Lists each hold, with whether it has lapsed."""
    holds = list(reader.objects(names.HOLDS))
    now = reader.now() if holds else 0.0
    return [(hold, now - hold.updated >= LAPSE_SECONDS) for hold in holds]


def _ignore(error: Exception) -> None:
    """Drops the error with which renewing ends when the connection is closed."""
