"""Checks of the arguments that users give."""

from __future__ import annotations

import math
from typing import Sequence


def check_choice(setting: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{setting} must be one of {', '.join(choices)}; got {value!r}")


def check_number(
    setting: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, float))
        or (whole and not isinstance(value, int))
        or not (math.isfinite(value) and low <= value <= high)
    ):
        kind = "a whole number" if whole else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{setting} must be {kind} {bounds}; got {value!r}")
