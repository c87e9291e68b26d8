"""Progress on stderr: a bar on a terminal, a plain line now and then in a pipe."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import Callable, Iterator

from tfckpt_hooks.cli import output
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.runtime.threads import start_thread

_BAR_INTERVAL = 0.2
_LINE_INTERVAL = 5.0
BYTES = "B"


class Tally:
    """A count that threads add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value = 0

    def add(self, amount: int = 1) -> None:
        with self._lock:
            self._value += amount

    def value(self) -> int:
        return self._value


@contextlib.contextmanager
def progress(label: str, total: int, unit: str, done: Callable[[], int]) -> Iterator[None]:
    """Polls `done` from a thread, so the clock moves during a stall. Quick work shows nothing."""
    finished = threading.Event()
    show = _show_bar if sys.stderr.isatty() else _show_lines
    thread = start_thread(
        "progress", lambda: show(label, total, unit, lambda: min(done(), total), finished)
    )
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _show_bar(
    label: str, total: int, unit: str, done: Callable[[], int], finished: threading.Event
) -> None:
    if finished.wait(_BAR_INTERVAL):
        return
    from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

    output.bar_is_showing.set()
    try:
        with contextlib.suppress(OSError), tqdm(
            desc=label,
            total=total,
            unit=unit,
            unit_scale=unit == BYTES,
            unit_divisor=1024,
            smoothing=0,
            miniters=0,
            dynamic_ncols=True,
            leave=False,
        ) as bar:
            while not finished.wait(_BAR_INTERVAL):
                bar.update(max(0, done() - bar.n))
    finally:
        output.bar_is_showing.clear()


def _show_lines(
    label: str, total: int, unit: str, done: Callable[[], int], finished: threading.Event
) -> None:
    started = time.monotonic()
    while not finished.wait(_LINE_INTERVAL):
        so_far = done()
        if unit == BYTES:
            line = f"{label}: {format_size(so_far)} of {format_size(total)}"
        else:
            line = f"{label}: {so_far:,} of {output.count(total, unit)}"
        if 0 < so_far < total:
            left = (time.monotonic() - started) * (total - so_far) / so_far
            line += f", about {format_seconds(left)} left"
        output.note(line)
