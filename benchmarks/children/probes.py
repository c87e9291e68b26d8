"""Measures the process from within."""

from __future__ import annotations

import ctypes
import functools
import re
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Row


def reset_peak_memory() -> None:
    # Or freed memory that malloc still holds would pad the baseline, and hide what a save adds.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    return _memory("VmHWM")


def resident_memory() -> int:
    return _memory("VmRSS")


def _memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def time_calls(owner: type, method: str) -> list[float]:
    """The list gains the seconds of each call from now on."""
    stock, calls = getattr(owner, method), []

    @functools.wraps(stock)
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.monotonic()
        try:
            return stock(*args, **kwargs)
        finally:
            calls.append(time.monotonic() - started)

    setattr(owner, method, timed)
    return calls


class SetUpTimer:
    """The listener's work before the first session."""

    def __init__(self) -> None:
        from tfckpt_hooks.publish.writer import Writer
        from tfckpt_hooks.training.graph_ops import GraphOps

        self._recover = time_calls(Writer, "recover")
        self._ops = time_calls(GraphOps, "__init__")

    def read(self) -> Row:
        return {
            "setup": sum(self._recover) + sum(self._ops),
            "recovery_seconds": sum(self._recover),
            "adding_ops_seconds": sum(self._ops),
        }
