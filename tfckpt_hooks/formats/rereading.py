"""One bad read proves nothing. Bytes are damaged only if two reads agree on them (promise 9)."""

from __future__ import annotations

from typing import Callable, Hashable, TypeVar

from tfckpt_hooks.errors import NewerFormat
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)
_MOST_READS = 5


class Unsteady(UnknownFormat):
    """Every read was bad, and no two agreed."""


class Evidence:
    """What one attempt has read."""

    def __init__(self) -> None:
        self.hashes: set[int] = set()

    def note(self, reading: H) -> H:
        self.hashes.add(hash(reading))
        return reading


def read_until_agreed(attempt: Callable[[Evidence], T]) -> T:
    """Repeats `attempt` until it returns, or has found fault twice with the same evidence."""
    earlier: list[set[int]] = []
    for _ in range(_MOST_READS):
        evidence = Evidence()
        try:
            return attempt(evidence)
        except (FormatError, NewerFormat):
            if evidence.hashes in earlier:
                raise
            earlier.append(evidence.hashes)
    raise Unsteady("it reads differently each time")
