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
import re
import socket
from typing import Any, Callable, TypeVar

from tfckpt_hooks.errors import CheckpointError, NotFound, PreconditionFailed, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.formats.manifest import is_id
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.store import Body, ObjectInfo, ReadableStore, Store, generation_of

T = TypeVar("T")
_FORMAT = 1
_MAX_RECORD_BYTES = 65536
_QUICK_TRIES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 4.0


class Ownership:
    """Making one takes the run over."""

    def __init__(self, store: Store, rng: random.Random, lost_id: Callable[[], str]) -> None:
        self.expects_state_file = False  # If that is gone too, the whole run was wiped.
        self.run_id = self._writer = ""
        self._store = store
        self._rng = rng
        self._record: Body | None = None
        despite_races(lambda: self._write_record(lambda old: old.get("run_id") or lost_id()))

    def begin_new_run(self) -> None:
        """Disowns every stage of the run so far, so that none undoes a rollback."""
        despite_races(lambda: self._write_record(lambda old: ""))

    def confirm(self, store: Store | None = None) -> None:
        despite_races(lambda: self._confirm(store or self._store))

    def _confirm(self, store: Store) -> None:
        assert self._record is not None
        info = store.stat(names.OWNER)
        if info and (info.size, store.crc_of(info)) == (self._record.size, self._record.crc):
            return
        other = _read_record(store, info) if info else {}
        if other.get("writer") == self._writer:  # It was reformatted, or read badly once.
            return
        if other:
            raise WriterConflictError(
                f"Another job (process {_shown(other.get('pid'))} on {_shown(other.get('host'))}) "
                f"has taken over {store.url('')}, so this one stops. Give each job its own "
                "model_dir."
            )
        if self.expects_state_file and self._store.stat(names.STATE) is None:
            raise WriterConflictError(
                f"{store.url(names.OWNER)} is gone, so model_dir was wiped under this job. "
                "Start the job again."
            )
        store.write(names.OWNER, self._record, generation_of(info))
        logger.warning(
            "%s was %s, and is written anew. If a lifecycle rule did that, exempt %s.",
            store.url(names.OWNER),
            "garbled" if info else "deleted",
            names.OURS,
        )

    def _write_record(self, run_id: Callable[[dict[str, Any]], str]) -> None:
        info = self._store.stat(names.OWNER)
        if self._record is not None:
            self.confirm()
        previous = _read_record(self._store, info) if info else {}
        chosen = run_id(previous) or new_id(self._rng)
        record = {
            "format": _FORMAT,
            "run_id": chosen,
            "check": crc.crc32c(chosen.encode()),
            "writer": new_id(self._rng),
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        body = Body.of_bytes(json.dumps(record).encode())
        if self._store.write(names.OWNER, body, generation_of(info)).held:
            raise CheckpointError(
                f"The bucket of {self._store.url('')} puts a hold or a retention period on every "
                "new object. A run must replace and delete objects, so train in another bucket."
            )
        self._record, self.run_id, self._writer = body, str(record["run_id"]), str(record["writer"])


def read_run_id(store: ReadableStore) -> str:
    """Without taking over. Empty if there is none."""

    def read() -> str:
        info = store.stat(names.OWNER)
        return str(_read_record(store, info).get("run_id") or "") if info else ""

    return despite_races(read)  # A takeover may replace it between the two requests.


def _read_record(store: ReadableStore, info: ObjectInfo) -> dict[str, Any]:
    """Empty if garbled."""
    if info.size > _MAX_RECORD_BYTES or info.gzipped:
        return {}
    data = store.read_all(info)
    if crc.crc32c(data) != store.crc_of(info):
        raise NotFound(f"{store.url(info.name)} reads differently each time")
    try:
        record = dict(json.loads(data))
        newer = record["format"] > _FORMAT
    except (ValueError, TypeError, LookupError, RecursionError):
        return {}
    if newer:
        raise CheckpointError(
            f"{store.url(info.name)} was written by a newer tfckpt-hooks. Upgrade the package."
        )
    if not is_id(record.get("run_id")):
        return {}
    check = crc.crc32c(record["run_id"].encode())
    return record if record.get("check", check) == check else {**record, "run_id": ""}


def _shown(value: object) -> str:
    return re.sub(r"[^\w.-]", "?", str(value)[:100]) if isinstance(value, (int, str)) else "?"


def despite_races(change: Callable[[], T], tries: int = 10) -> T:
    """Repeats a read-then-write whose reading was overtaken, as by an old job's late request.

    A race or two are retried at once. More mean rivals, whom random, growing pauses spread out.
    """
    for lost in range(1, tries):
        with contextlib.suppress(PreconditionFailed, NotFound):
            return change()
        if lost >= _QUICK_TRIES:
            longest = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (lost - _QUICK_TRIES))
            Clock().sleep(random.SystemRandom().uniform(0, longest))
    return change()


def new_id(rng: random.Random) -> str:
    return f"{rng.getrandbits(64):016x}"
