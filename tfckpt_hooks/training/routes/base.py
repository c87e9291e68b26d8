"""What all routes have in common."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.heap import HeapTrimmer
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.snapshot.snapshot import Snapshot

if TYPE_CHECKING:
    from tfckpt_hooks.training.snapshot.copies import Shard

_TRIM_INTERVAL = 0.02


class Refused(CheckpointError):
    """A worker may not write to the bucket."""


class Route(abc.ABC):
    """Made while the graph is open, with all its ops on the switchboard."""

    is_local = False

    @property
    def is_writing(self) -> bool:
        """Whether a host is in a write that closing the session would have to wait for."""
        return False

    @abc.abstractmethod
    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        """Reserves room in `pending`, and adds every shard to it."""


def write_shards(
    clock: Clock, shards: list[Shard], write: Callable[[Shard], None], at_once: int
) -> None:
    pool, heap = ThreadPool(clock, at_once, "shards"), HeapTrimmer()
    try:
        with repeating(clock, "heap", _TRIM_INTERVAL, heap.trim_if_grown):
            pool.run_all(functools.partial(write, shard) for shard in shards)
    finally:
        # A write that outlived its checkpoint could fill the disk under the next.
        pool.wait_until_idle(LIMITED_ELSEWHERE)
        heap.trim()
