"""When to gather the segments that workers have not yet written to the bucket."""

from __future__ import annotations

from typing import Sequence

# Bytes a second. TensorFlow's own transfers show no progress, so their limits grow with their size.
SLOWEST_SOUND_SPEED = 10e6
_GATHER_SPEED = 125e6  # The slowest in docs/benchmarks.md, rounded down.
_IDLE_LIMIT = 120.0
_SEALING_SECONDS = 2.0


def gather_seconds(sizes: Sequence[int]) -> float:
    return 1 + sum(sizes) / _GATHER_SPEED


def idle_limit(sizes: Sequence[int], patience: float) -> float:
    """Returns how long to wait for the largest segment, leaving time to gather it."""
    return min(max(_IDLE_LIMIT, max(sizes, default=0) / SLOWEST_SOUND_SPEED), patience / 2)


def is_last_chance(sizes: Sequence[int], time_left: float) -> bool:
    """Tells whether to gather now, after SIGTERM: late, since the stage may die with its machine.

    A gather that cannot finish would only slow the writes, which still may.
    """
    needed = gather_seconds(sizes)
    return needed <= time_left <= 1.5 * needed + _SEALING_SECONDS
