"""One writer at a time.

A lease would make a dead job block its restart, so the newest job simply takes over. The older
one is kept out by order: it reads a name's generation, *then* confirms that it is the owner, then
writes conditionally. However late that write lands, it cannot replace anything written since the
takeover.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import socket
from typing import Any, Callable, TypeVar

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.formats import names
from tfckpt_hooks.storage.store import (
    ABSENT,
    Body,
    NotFound,
    ObjectInfo,
    PreconditionFailed,
    Store,
)

T = TypeVar("T")
_FORMAT = 1
_MAX_RECORD_BYTES = 65536
_MAX_RACES = 10


class Ownership:
    def __init__(self, store: Store, rng: random.Random) -> None:
        self._store = store
        self._rng = rng
        self._record: Body | None = None
        self.run_id = ""

    def take(self) -> None:
        """Takes over the first time. Later it only confirms, or two jobs would trade places."""
        if self._record is None:
            despite_races(lambda: self._write_record(new_run=False))
        else:
            self.confirm()

    def begin_new_run(self) -> None:
        """Disowns every stage of the run so far, so that none undoes a rollback."""
        despite_races(lambda: self._write_record(new_run=True))

    def confirm(self, store: Store | None = None) -> None:
        assert self._record is not None
        store = store or self._store
        info = store.stat(names.OWNER)
        if info is None:
            raise WriterConflictError(
                f"{store.url(names.OWNER)} is gone, so model_dir was wiped under this job. "
                "Start the job again."
            )
        if (info.size, store.crc_of(info)) != (self._record.size, self._record.crc):
            other: dict[str, Any] = {}
            with contextlib.suppress(NotFound):
                other = _read_record(self._store, info)
            raise WriterConflictError(
                f"Another job (process {other.get('pid', '?')} on {other.get('host', '?')}) has "
                f"taken over {store.url('')}, so this one stops. Give each job its own model_dir."
            )

    def _write_record(self, new_run: bool) -> None:
        info = self._store.stat(names.OWNER)
        if self._record is not None:
            self.confirm()
        previous = _read_record(self._store, info) if info and not new_run else {}
        record = {
            "format": _FORMAT,
            "run_id": previous.get("run_id") or new_id(self._rng),
            "writer": new_id(self._rng),
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        body = Body.of_bytes(json.dumps(record).encode())
        self._store.write(names.OWNER, body, generation_of(info))
        self._record, self.run_id = body, str(record["run_id"])


def read_run_id(store: Store) -> str:
    """Without taking over. Empty if there is none."""

    def read() -> str:
        info = store.stat(names.OWNER)
        return str(_read_record(store, info).get("run_id") or "") if info else ""

    return despite_races(read)  # A takeover may replace it between the two requests.


def _read_record(store: Store, info: ObjectInfo) -> dict[str, Any]:
    """Empty if garbled."""
    try:
        record = dict(json.loads(store.read(info, 0, min(info.size, _MAX_RECORD_BYTES))))
        newer = record["format"] > _FORMAT
    except (ValueError, TypeError, LookupError, RecursionError):
        return {}
    if newer:
        raise CheckpointError(
            f"{store.url(info.name)} was written by a newer tfckpt-hooks. Upgrade the package."
        )
    return record


def despite_races(change: Callable[[], T]) -> T:
    """Repeats a read-then-write whose reading was overtaken, as by an old job's late request."""
    for _ in range(_MAX_RACES - 1):
        with contextlib.suppress(PreconditionFailed, NotFound):
            return change()
    return change()


def generation_of(info: ObjectInfo | None) -> int:
    return info.generation if info else ABSENT


def new_id(rng: random.Random) -> str:
    return f"{rng.getrandbits(64):016x}"
