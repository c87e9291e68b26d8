"""Checks many steps at once, and bears with a job that changes them meanwhile."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence, TypeVar

from tfckpt_hooks.cli.connection import CONCURRENCY, Connection
from tfckpt_hooks.cli.progress import BYTES, Tally, progress
from tfckpt_hooks.run import checkpoint as survey
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.store import NotFound, ObjectInfo, Store
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")


class Finding(NamedTuple):
    step: Checkpoint
    verdict: Verdict


def check_steps(
    connection: Connection,
    steps: Sequence[Checkpoint],
    deep: bool = False,
    latest: str | None = None,
) -> list[Finding]:
    """In the order given. A step that is deleted while it is being checked is left out."""
    checked, read = Tally(), Tally()
    store = _CountingReads(connection.store, read)
    reads_all = deep or not connection.location.bucket  # A folder keeps no checksums.
    depth = integrity.EVERY_TENSOR if deep else integrity.CHECKSUMS
    # Apart from the connection's, since the steps' tasks wait for these.
    shard_workers = ThreadPool(CONCURRENCY if reads_all else 0, "shard")

    def check(step: Checkpoint) -> Finding | None:
        while step.files:
            try:
                # Only the latest's global step is of use, and each costs a request.
                verdict = connection.examiner.recall(step) or integrity.examine(
                    store, step, depth, step.prefix == latest, shard_workers
                )
                connection.examiner.remember(step, verdict)
                return Finding(step, verdict)
            except NotFound:
                files = survey.list_files(store, step.prefix)
                if files == step.files:
                    raise
                step = step._replace(files=files)
        return None

    def check_and_count(step: Checkpoint) -> Finding | None:
        finding = check(step)
        checked.add()
        return finding

    if reads_all:
        showing = progress("Reading", sum(step.size for step in steps), BYTES, read.value)
    else:
        showing = progress("Checking", len(steps), "step", checked.value)
    try:
        with showing:
            tasks = (functools.partial(check_and_count, step) for step in steps)
            return [finding for finding in connection.workers.run_all(tasks) if finding]
    finally:
        shard_workers.close(0)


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
