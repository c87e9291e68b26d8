"""What all routes have in common."""

from __future__ import annotations

import abc
import ctypes
import functools
import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.snapshot.snapshot import Snapshot

if TYPE_CHECKING:
    from tfckpt_hooks.training.snapshot.plan import Segment

_TRIM_INTERVAL = 0.02
_SLACK = 48 * MIB
_STATM = Path("/proc/self/statm")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


class Refused(CheckpointError):
    """A worker may not write to the bucket."""


class Route(abc.ABC):
    """A way to stage a snapshot. It puts its ops on the switchboard while the graph is open."""

    is_local = False
    needs_room = True  # For the segments, in the stage.

    @property
    def is_writing(self) -> bool:
        """Whether a host is in a write that closing the session would have to wait for."""
        return False

    @abc.abstractmethod
    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        """Reserves room in `pending`, and adds every segment to it."""


def write_segments(
    clock: Clock, segments: list[Segment], write: Callable[[Segment], None], at_once: int
) -> None:
    pool, heap = ThreadPool(clock, at_once, "segments"), HeapTrimmer()
    try:
        with repeating(clock, "heap", _TRIM_INTERVAL, heap.trim_if_grown):
            pool.run_all(functools.partial(write, segment) for segment in segments)
    finally:
        # A write that outlived its checkpoint could fill the disk under the next.
        pool.wait_until_idle(LIMITED_ELSEWHERE)
        heap.trim()


class HeapTrimmer:
    """Gives freed memory back to the system. SaveV2 takes a new aligned buffer for every 8 MiB,
    and glibc would keep over 100 MiB of them for each thread that writes."""

    def __init__(self) -> None:
        self._floor = _resident_bytes()

    def trim(self) -> None:
        if _malloc_trim is not None:
            _malloc_trim(0)
        self._floor = _resident_bytes()

    def trim_if_grown(self) -> None:
        """Trims the heap once it has grown enough to pay for walking and locking all of it."""
        if _resident_bytes() > self._floor + _SLACK:
            self.trim()


def _resident_bytes() -> int:
    try:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
