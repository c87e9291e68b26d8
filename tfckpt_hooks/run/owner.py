"""Keeps a run to one writer at a time.

A lease would make a dead job block its restart, so the newest job simply takes over. The older
one is kept out by order: it reads a name's generation, *then* confirms that it is the owner, then
writes conditionally. However late that write lands, it cannot replace anything written since the
takeover.
"""

from __future__ import annotations

import os
import random
import socket
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.run.small_objects import despite_races, new_id, read_record, update
from tfckpt_hooks.storage.store import Body, ObjectInfo, ReadableStore, Store, generation_of


class Ownership:
    """One job's claim on a run. Making one takes the run over."""

    def __init__(self, store: Store, rng: random.Random, lost_id: Callable[[], str]) -> None:
        self.expects_state_file = False  # If that is gone too, the whole run was wiped.
        self._store = store
        self._rng = rng
        self._claim(lambda old: run_id_in(store, old) or lost_id())

    def begin_new_run(self) -> None:
        """Disowns every stage of the run so far, so that none undoes a rollback."""
        self._claim(lambda old: self.confirm())

    def confirm(self, store: Store | None = None) -> None:
        """Raises WriterConflictError if another job has taken over, or the run was wiped."""
        despite_races(lambda: self._confirm(store or self._store))

    def _confirm(self, store: Store) -> None:
        info, own = store.stat(names.OWNER), Body.of_bytes(records.serialize_owner(self.owner))
        if info and (info.size, store.crc_of(info)) == (own.size, own.crc):
            return
        other = _read_owner(store, info)
        if other and other.writer == self.owner.writer:  # It was reformatted, or read badly once.
            return
        if other:
            raise WriterConflictError(
                f"Another job (process {other.pid} on {other.host}) has taken over "
                f"{store.url('')}, so this one stops. Give each job its own model_dir."
            )
        if self.expects_state_file and self._store.stat(names.STATE) is None:
            raise WriterConflictError(
                f"{store.url(names.OWNER)} is gone, so model_dir was wiped under this job. "
                "Start the job again."
            )
        store.write(names.OWNER, own, generation_of(info))
        logger.warning(
            "%s was %s, and is written anew. If a lifecycle rule did that, exempt %s.",
            *(store.url(names.OWNER), "garbled" if info else "deleted", names.OURS),
        )

    def _claim(self, run_id_after: Callable[[ObjectInfo | None], str | None]) -> None:
        claims = []

        def claim(old: ObjectInfo | None) -> bytes:
            run_id, host = run_id_after(old) or new_id(self._rng), socket.gethostname()
            claims.append(records.Owner(run_id, new_id(self._rng), host, os.getpid()))
            return records.serialize_owner(claims[-1])

        written = update(self._store, names.OWNER, claim)
        if written and written.held:
            raise CheckpointError(
                f"The bucket of {self._store.url('')} puts a hold or a retention period on every "
                "new object. A run must replace and delete objects, so train in another bucket."
            )
        self.owner: records.Owner = claims[-1]


def run_id_in(store: ReadableStore, record: ObjectInfo | None) -> str:
    """Returns the run's id from its owner record, or "" if that is missing or garbled."""
    owner = _read_owner(store, record)
    return owner.run_id if owner else ""


def _read_owner(store: ReadableStore, info: ObjectInfo | None) -> records.Owner | None:
    return records.parse_owner(read_record(store, info), store.url(names.OWNER))
