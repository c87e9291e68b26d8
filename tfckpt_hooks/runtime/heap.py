"""Gives freed memory back to the system while a step is staged.

SaveV2 takes a new aligned buffer for every 8 MiB that it writes. glibc neither reuses nor returns
many of them, which leaves over 100 MiB with each thread that writes.
"""

from __future__ import annotations

import ctypes
import mmap
from pathlib import Path

from tfckpt_hooks.policy.units import MIB

_SLACK = 48 * MIB
_STATM = Path("/proc/self/statm")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


class HeapTrimmer:
    def __init__(self) -> None:
        self._floor = _resident_bytes()

    def trim(self) -> None:
        if _malloc_trim is not None:
            _malloc_trim(0)
        self._floor = _resident_bytes()

    def trim_if_grown(self) -> None:
        """Cheap to call often. A trim is not: it walks every heap, and locks each in turn."""
        if _resident_bytes() > self._floor + _SLACK:
            self.trim()


def _resident_bytes() -> int:
    try:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
