"""Tells a caller's callback how far an activity has come."""

from __future__ import annotations

import contextlib
from typing import Iterator

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.results import OnProgress, ProgressUpdate
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import repeating
from tfckpt_hooks.runtime.waiting import Progress

_INTERVAL = 0.2


@contextlib.contextmanager
def reporting(
    clock: Clock,
    callback: OnProgress,
    activity: str,
    total: int,
    unit: str = "byte",
    counted: Progress | None = None,
) -> Iterator[Progress]:
    """Reports progress from a thread of its own, so that updates go on during a stall."""
    if callback is not None and not callable(callback):
        raise SettingError(f"progress must be a function or None, not {callback!r}.")
    progress = counted or Progress(clock)

    def report(finished: bool = False) -> None:
        if callback:
            callback(ProgressUpdate(activity, min(progress.done, total), total, unit, finished))

    try:
        with repeating(clock, "progress", _INTERVAL, report):
            yield progress
        progress.done = total  # Some of the work may have turned out to be done already.
    finally:
        report(finished=True)
