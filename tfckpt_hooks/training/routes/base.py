"""One snapshot's life, from its taking until it is staged."""

from __future__ import annotations

import abc
import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from typing import Any, Callable, Iterator

from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.heap import HeapTrimmer
from tfckpt_hooks.training.snapshot.copies import Measure, Shard

_POLL = 0.02


class SnapshotLost(Exception):
    """The session or a worker went away, and took the snapshot along."""


class Snapshot:
    def __init__(
        self, session: Any, step: int, time_left: Callable[[], float] = lambda: math.inf
    ) -> None:
        self.time_left = time_left  # Until the process must be gone.
        self.session = session
        self.step = step
        self.phase = "snapshot"
        self.measures: list[list[Measure]] = []
        self.last_progress = time.monotonic()
        self.awaited = False  # Training is paused for it.
        self.idle_limit: float | None = None  # Set once its session is about to end.
        self._abandoned: str | None = None
        self._lock = threading.Lock()
        self._busy_with: list[str] = []

    def size_of(self, shard: Shard) -> int:
        return sum(measure.size for measure in self.measures[shard.number])

    def enter(self, phase: str) -> None:
        """Phase "snapshot" is followed by "staging", then "syncing"."""
        self.check()
        self.phase = phase
        self.note_progress()

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def abandon(self, reason: str) -> None:
        self._abandoned = self._abandoned or reason

    def check(self) -> None:
        if self._abandoned:
            raise SnapshotLost(self._abandoned)

    @contextlib.contextmanager
    def working_on(self, shard: Shard, file: object) -> Iterator[None]:
        """Makes the shard show in reports of a slow save."""
        self.check()
        description = f"{shard}, to {file}"
        with self._lock:
            self._busy_with.append(description)
        try:
            yield
        finally:
            with self._lock:
                self._busy_with.remove(description)

    def unfinished(self) -> list[str]:
        with self._lock:
            return list(self._busy_with)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.session.run(*args, **kwargs)
        except RuntimeError as error:
            raise SnapshotLost("its session was closed") from error


class Route(abc.ABC):
    """Made while the graph is open, with all its ops on the switchboard."""

    @property
    def is_writing(self) -> bool:
        """Whether a host is in a write that closing the session would have to wait for."""
        return False

    @abc.abstractmethod
    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        """Reserves room in `draft`, and adds every shard to it."""


def write_shards(shards: list[Shard], write: Callable[[Shard], None], at_once: int) -> None:
    workers, heap = ThreadPool(at_once, "shards"), HeapTrimmer()
    tasks = [workers.submit(functools.partial(write, shard)) for shard in shards]
    try:
        while tasks:
            done, rest = concurrent.futures.wait(tasks, _POLL, concurrent.futures.FIRST_COMPLETED)
            for task in done:
                task.result()
            tasks = list(rest)
            heap.trim_if_grown()
    finally:
        # A write that outlived its draft could fill the disk under the next.
        concurrent.futures.wait([task for task in tasks if not task.cancel()])
        workers.close(timeout=1)
        heap.trim()
