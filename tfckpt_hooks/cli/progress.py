"""Shows progress on stderr: a bar on a terminal, or a plain line now and then in a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Callable

from tfckpt_hooks.cli import output
from tfckpt_hooks.operations.results import ProgressUpdate
from tfckpt_hooks.policy.units import count, format_seconds, format_size

_LINE_INTERVAL = 5.0


def display() -> Callable[[ProgressUpdate], None]:
    return Bar() if sys.stderr.isatty() else Lines(time.monotonic)


class Bar:
    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, update: ProgressUpdate) -> None:
        with contextlib.suppress(OSError):
            if not update.finished:
                self._bar = self._open(update) if self._bar is None else self._bar
                self._bar.update(max(0, update.done - self._bar.n))
            elif self._bar is not None:
                bar, self._bar = self._bar, None
                output.bar_is_showing.clear()
                bar.close()

    def _open(self, update: ProgressUpdate) -> Any:
        from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

        output.bar_is_showing.set()
        return tqdm(
            desc=update.activity,
            total=update.total,
            unit="B" if update.unit == "byte" else update.unit,
            unit_scale=update.unit == "byte",
            unit_divisor=1024,
            smoothing=0,
            miniters=0,
            dynamic_ncols=True,
            leave=False,
        )


class Lines:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._started: float | None = None
        self._told = 0.0

    def __call__(self, update: ProgressUpdate) -> None:
        now, done, total = self._now(), update.done, update.total
        if update.finished:
            self._started = None
        elif self._started is None:
            self._started = self._told = now
        elif now - self._told >= _LINE_INTERVAL:
            self._told = now
            if update.unit == "byte":
                line = f"{update.activity}: {format_size(done)} of {format_size(total)}"
            else:
                line = f"{update.activity}: {done:,} of {count(total, update.unit)}"
            if 0 < done < total:
                left = (now - self._started) * (total - done) / done
                line += f", about {format_seconds(left)} left"
            output.note(line)
