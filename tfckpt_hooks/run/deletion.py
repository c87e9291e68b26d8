"""Finds and deletes a checkpoint's objects, for a job and for `prune`."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Mapping, Sequence

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.run.checkpoint import index_first
from tfckpt_hooks.run.holds import HoldWatch
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.store import ObjectInfo


def find_deletable(
    reader: RunReader,
    pool: ThreadPool,
    holds: HoldWatch,
    prefixes: Sequence[str],
    input_states: Callable[[int], Iterable[str]],
) -> dict[str, list[ObjectInfo]]:
    """Returns the objects of each checkpoint that no pin, reader or bucket policy protects.

    They include its scores, dead readers' holds, and the `input_states` of its step.
    """

    def objects_of(prefix: str) -> list[ObjectInfo]:
        stems = (prefix, *input_states(names.step_of(prefix)))
        files = [info for stem in stems for info in reader.files_of(stem).values()]
        return [*files, *reader.objects(f"{names.METRICS}{prefix}@")]

    listings = pool.run_all(functools.partial(objects_of, prefix) for prefix in prefixes)
    pins, in_use = reader.pins(), holds.look()  # Last, so that they are as fresh as can be.
    return {
        prefix: [*objects, *holds.on(prefix)]
        for prefix, objects in zip(prefixes, listings)
        if not (prefix in pins or prefix in in_use or any(info.held for info in objects))
    }


def delete_checkpoints(
    pool: ThreadPool,
    objects: Mapping[str, Sequence[ObjectInfo]],
    delete: Callable[[ObjectInfo], StoreError | None],
) -> dict[str, StoreError]:
    """Deletes the indexes, and then the rest of each checkpoint. Returns the errors by prefix."""
    failed: dict[str, StoreError] = {}
    for batch in (0, 1):
        doomed = [
            (p, i) for p in objects if p not in failed for i in index_first(objects[p])[batch]
        ]
        errors = pool.run_all(functools.partial(delete, info) for _, info in doomed)
        for (prefix, _), error in zip(doomed, errors):
            if error:
                failed.setdefault(prefix, error)
    return failed
