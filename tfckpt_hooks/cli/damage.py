"""Checks many steps at once, and bears with a job that changes them meanwhile."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence, TypeVar

from tfckpt_hooks.cli.connection import CONCURRENCY, Connection
from tfckpt_hooks.cli.inventory import size_of
from tfckpt_hooks.cli.progress import BYTES, Tally, progress
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.publish import survey
from tfckpt_hooks.publish.survey import StoredStep
from tfckpt_hooks.publish.workers import Workers
from tfckpt_hooks.storage.store import NotFound, ObjectInfo, Store
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")


class Finding(NamedTuple):
    step: StoredStep
    problems: list[str]  # Empty if it is whole.


def check_steps(
    connection: Connection, steps: Sequence[StoredStep], deep: bool = False
) -> list[Finding]:
    """In the order given. A step that is deleted while it is being checked is left out."""
    checked, read = Tally(), Tally()
    store = _CountingReads(connection.store, read)
    shard_workers = Workers(CONCURRENCY, "shard")  # Apart, since the steps' tasks wait for these.

    def check(step: StoredStep) -> Finding | None:
        while step.files:
            try:
                if deep:
                    return Finding(step, _find_damage_deeply(store, step, shard_workers))
                return Finding(step, survey.find_damage(store, step))
            except NotFound:
                files = survey.list_files(store, step.prefix)
                if files == step.files:
                    raise
                step = step._replace(files=files)
        return None

    def check_and_count(step: StoredStep) -> Finding | None:
        finding = check(step)
        checked.add()
        return finding

    if deep or not connection.location.bucket:  # A folder keeps no checksums, so all is read.
        showing = progress("Reading", sum(map(size_of, steps)), BYTES, read.value)
    else:
        showing = progress("Checking", len(steps), "step", checked.value)
    try:
        with showing:
            tasks = (functools.partial(check_and_count, step) for step in steps)
            return [finding for finding in connection.workers.run_all(tasks) if finding]
    finally:
        shard_workers.close(0)


def _find_damage_deeply(store: Store, step: StoredStep, workers: Workers) -> list[str]:
    """As `find_damage(deep=True)`, but with the shards side by side: one step can be 45 GB."""
    try:
        index = survey.read_index(store, step.index_file) if step.index_file else None
    except FormatError:
        index = None
    if index is None:
        return survey.find_damage(store, step)
    shards = index.by_shard()

    def check(number: int) -> str | None:
        suffix = names.data_suffix(number, len(shards))
        shard = step.files.get(suffix)
        if shard is None:
            return f"{step.prefix}.{suffix} is missing"
        problem = survey.find_shard_damage(store, shard, shards[number], deep=True)
        return problem and f"{shard.name} {problem}"

    problems = workers.run_all(functools.partial(check, number) for number in range(len(shards)))
    return [problem for problem in problems if problem]


class _CountingReads(StoreWrapper):
    def __init__(self, inner: Store, tally: Tally) -> None:
        super().__init__(inner)
        self._tally = tally

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        data = super().read(info, start, end)
        self._tally.add(len(data))
        return data

    def _around(self, request: Callable[[], T], changes: str | None = None) -> T:
        return request()
