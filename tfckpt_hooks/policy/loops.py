"""How many steps a TPU loop may have, given that SIGTERM can save only between two loops."""

from __future__ import annotations

import math

_SHARE_OF_GRACE = 0.5  # The rest is for the save.
_HEADROOM = 0.8


def is_too_long(seconds: float, shutdown_grace: float) -> bool:
    return 0 < shutdown_grace * _SHARE_OF_GRACE < seconds


def advised_time(shutdown_grace: float) -> float:
    return shutdown_grace * _SHARE_OF_GRACE * _HEADROOM


def advised_steps(configured: int, step_seconds: float, shutdown_grace: float) -> int:
    """A divisor of `configured`, so that loops still end at every step where they do now."""
    most = min(configured, int(advised_time(shutdown_grace) / step_seconds))
    return next((steps for steps in range(most, 1, -1) if configured % steps == 0), 1)


def next_steps(steps_left: int, step_seconds: float | None, limit: float) -> int:
    """The first of the equal loops, each within `limit`, that make up `steps_left`."""
    fitting = max(1, int(limit * _HEADROOM / step_seconds)) if step_seconds else 1
    return math.ceil(steps_left / math.ceil(steps_left / fitting)) if steps_left > 0 else steps_left
