"""Tries each kind of request that a job relies on, on scratch objects."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from tfckpt_hooks.errors import NotFound, PreconditionFailed, StoreError
from tfckpt_hooks.storage.appending import write_by_consuming_append
from tfckpt_hooks.storage.store import ABSENT, NO_OBJECTS_GENERATION, Body, ObjectInfo, Store

_BYTES = 64


class TrialRequests:
    """Tries a store's requests. A trial raises StoreError if it fails, or returns any warning."""

    def __init__(self, store: Store, scratch: str) -> None:
        self._store, self._scratch = store, scratch
        self._contents: dict[str, bytes] = {}

    def by_name(self) -> dict[str, Callable[[], str | None]]:
        """Returns the trials. Delete is first, so that nothing is written that has to stay."""
        return {
            "delete": self._delete_nothing,
            "write": self._overwrite,
            "stat": self._stat,
            "read": self._read,
            "compose": self._compose,
            "append": self._append,
            "rewrite": self._rewrite,
            "preconditions": self._break_preconditions,
            "remove": self._list_and_remove,
        }

    def _delete_nothing(self) -> None:
        self._store.delete(f"{self._scratch}absent", NO_OBJECTS_GENERATION)

    def _overwrite(self) -> None:
        self._old = self._write("object")
        self._new = self._write("object", self._old.generation)

    def _stat(self) -> None:
        self._require(self._is_live(self._new), "does not show what was just written")

    def _break_preconditions(self) -> None:
        store, name, stale = self._store, self._new.name, self._old.generation
        requests: list[Callable[[], object]] = [
            lambda: self._write("object", ABSENT),
            lambda: self._write("object", stale),
            lambda: store.compose(name, [self._write("source")], stale),
            lambda: store.copy(name, self._write("original"), stale),
            lambda: store.delete(name, stale),
        ]
        for request in requests:
            with contextlib.suppress(PreconditionFailed):
                request()
            self._require(
                self._is_live(self._new), "ignores preconditions, so two jobs could damage a run"
            )

    def _read(self) -> None:
        middle = self._store.read(self._new, 10, 20)
        self._require(middle == self._contents[self._new.name][10:20], "misreads a range")
        with contextlib.suppress(NotFound):  # A versioned bucket still has it.
            old = self._store.read(self._old, 10, 20)
            self._require(old != middle, "ignores the generation that a read asks for")

    def _compose(self) -> str | None:
        parts = [self._write(f"part-{number}") for number in range(3)]
        whole = self._store.compose(f"{self._scratch}whole", parts, ABSENT, consume=True)
        self._require_contents(whole, parts)
        if any(map(self._is_live, parts)):
            return "leaves the parts, so soft delete bills each checkpoint twice"
        return None

    def _append(self) -> str | None:
        body = Body.of_bytes(os.urandom(_BYTES))
        if write_by_consuming_append(self._store, f"{self._scratch}appended", body):
            return None
        return (
            "cannot consume the object that it appends to. Event files are safe, but soft delete "
            "and versioning bill up to 1 MiB for each append"
        )

    def _rewrite(self) -> None:
        copy = self._store.copy(f"{self._scratch}copy", self._new, ABSENT)
        self._require_contents(copy, [self._new])

    def _list_and_remove(self) -> None:
        listed = [info.generation for info in self._store.list(self._new.name)]
        self._require(listed == [self._new.generation], "does not list what was just written")
        self._store.delete(self._new.name, self._new.generation)
        self._require(not self._store.stat(self._new.name), "still shows what was just deleted")

    def _write(self, name: str, if_generation: int = ABSENT) -> ObjectInfo:
        data = os.urandom(_BYTES)
        info = self._store.write(self._scratch + name, Body.of_bytes(data), if_generation)
        self._contents[info.name] = data
        return info

    def _is_live(self, info: ObjectInfo) -> bool:
        live = self._store.stat(info.name)
        return live is not None and live.generation == info.generation

    def _require_contents(self, info: ObjectInfo, sources: list[ObjectInfo]) -> None:
        expected = b"".join(self._contents[source.name] for source in sources)
        self._require(self._store.read_all(info) == expected, "gives back other bytes than it got")

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise StoreError(f"{self._store.url('')} {problem}. Use a standard bucket or a disk.")
