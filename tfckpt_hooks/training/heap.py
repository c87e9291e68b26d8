"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


def release_freed_memory() -> None:
    """glibc neither reuses nor returns SaveV2's aligned buffers: over 100 MiB more each save."""
    if _malloc_trim is not None:
        _malloc_trim(0)
