"""One snapshot's life, from its taking until it is staged."""

from __future__ import annotations

import contextlib
import enum
import math
from typing import Any, Iterator, NamedTuple, Protocol

from tfckpt_hooks.runtime.clock import Clock


class SnapshotLost(Exception):
    """The session or a worker went away, and took the snapshot along."""


class InputFailed(SnapshotLost):
    """The input's state holds a failed read. No host is at fault, and a new session mends it."""


class Phase(enum.Enum):
    TAKING = "snapshot"
    STAGING = "staging"
    SYNCING = "syncing"
    LOST = "lost"


class Measure(NamedTuple):
    shape: tuple[int, ...]
    size: int


class _Segment(Protocol):
    @property
    def number(self) -> int: ...


class Snapshot:
    def __init__(self, session: Any, step: int, clock: Clock) -> None:
        self.session = session
        self.step = step
        self.sleep = clock.sleep
        self.phase = Phase.TAKING
        self.measures: list[list[Measure]] = []  # Of each segment's tensors.
        self.last_progress = clock.monotonic()
        self.awaited = False  # Training is paused for it.
        self.idle_limit = math.inf  # Set once its session is about to end.
        self.unfinished: list[str] = []
        self._clock = clock
        self._abandoned: str | None = None

    def size_of(self, segment: _Segment) -> int:
        return sum(measure.size for measure in self.measures[segment.number])

    def enter(self, phase: Phase) -> None:
        self.check()
        self.phase = phase
        self.note_progress()

    def note_progress(self) -> None:
        self.last_progress = self._clock.monotonic()

    def abandon(self, reason: str) -> None:
        self._abandoned = self._abandoned or reason
        self._clock.wake()

    def check(self) -> None:
        if self._abandoned:
            raise SnapshotLost(self._abandoned)

    @contextlib.contextmanager
    def working_on(self, segment: _Segment, file: object) -> Iterator[None]:
        """Makes the segment show in reports of a slow save."""
        self.check()
        description = f"{segment}, to {file}"
        self.unfinished.append(description)
        try:
            yield
        finally:
            self.unfinished.remove(description)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.session.run(*args, **kwargs)
        except RuntimeError as error:
            raise SnapshotLost("its session was closed") from error
