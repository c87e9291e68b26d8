"""Sizes, times and rates as people type them, and back."""

from __future__ import annotations

import contextlib
import datetime
import math
import numbers
import re
from typing import Mapping, Sequence

from tfckpt_hooks.errors import SettingError

MIB, GIB = 2**20, 2**30
AUTO = "auto"
_LONGEST_WAIT = 1e9  # 31 years. A thread cannot wait for much longer.

_SIZES = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{p + end: 1000**n for n, p in enumerate("kmgt", 1) for end in ("", "b")},
    **{p + end: 1024**n for n, p in enumerate("kmgt", 1) for end in ("i", "ib")},
}
_TIMES = {
    "ms": 0.001,
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_TERM = r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*"
_PER_SECOND = re.compile(r"\s*/\s*s(ec(ond)?)?\s*$", re.IGNORECASE)
_BITS = re.compile(r"[KMGT]i?b\b")


def parse_size(value: object, setting: str) -> int:
    size = _parse(value, _SIZES, setting, 'a size in bytes, such as 1000000 or "200MiB"')
    return max(1, round(size))  # Not ceil: 8.3 * 10**6 is a hair over 8,300,000.


def parse_byte_rate(value: object, setting: str) -> float:
    wanted = 'bytes a second, such as 50000000 or "1.5 GB/s"'
    return _parse(value, _SIZES, setting, wanted, per_second=True)


def parse_seconds(value: object, setting: str, *, zero: bool = False) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    wanted = 'a time in seconds, such as 90 or "15m"'
    return min(_parse(value, _TIMES, setting, wanted, zero=zero), _LONGEST_WAIT)


def parse_seconds_or_auto(value: object, setting: str) -> float | str | None:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    try:
        return None if value is None else parse_seconds(value, setting)
    except SettingError as error:
        raise SettingError(f'{error} It may also be "auto", or None to turn it off.') from None


def parse_number(value: object, setting: str, *, per_second: bool = False) -> float:
    return _parse(value, {"": 1}, setting, "a number", per_second=per_second)


def parse_count(value: object, setting: str, most: float = math.inf, zero: bool = False) -> int:
    number = _parse(value, {"": 1}, setting, "a whole number", zero=zero)
    if not number.is_integer():
        raise SettingError(f"{setting} must be a whole number, not {value!r}.")
    if number > most:
        raise SettingError(f"{setting} must be {most:,} at most, not {value!r}.")
    return int(number)


def parse_choice(value: object, setting: str, choices: Sequence[str]) -> str:
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    raise SettingError(f"{setting} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def parse_flag(value: object, setting: str) -> bool:
    if value in (True, False):
        return bool(value)
    raise SettingError(f"{setting} must be True or False, without quotes, not {value!r}.")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_seconds(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def _parse(
    value: object,
    units: Mapping[str, float],
    setting: str,
    wanted: str,
    *,
    zero: bool = False,
    per_second: bool = False,
) -> float:
    amount = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            amount = float(value)
    elif isinstance(value, str):
        if units is _SIZES and _BITS.search(value):
            raise SettingError(f"{setting}={value!r} may mean bits. Give bytes, with a capital B.")
        amount = _sum_terms(_PER_SECOND.sub("", value) if per_second else value, units)
    if not math.isfinite(amount):
        raise SettingError(f"{setting} must be {wanted}, not {value!r}.")
    if amount < 0 or (amount == 0 and not zero):
        raise SettingError(
            f"{setting} must be {'0 or more' if zero else 'above 0'}, not {value!r}."
        )
    return amount


def _sum_terms(text: str, units: Mapping[str, float]) -> float:
    """Reads "1.5 GB" or "1h30m"; NaN for anything else."""
    text = text.strip().lower()
    terms = re.findall(_TERM, text)
    # "1h30" and "1 000" are ambiguous, so only times with a unit on every term may have several.
    compound = units is _TIMES and all(unit for _, unit in terms)
    if not terms or re.sub(_TERM, "", text) or (len(terms) > 1 and not compound):
        return math.nan
    return sum(float(number) * units.get(unit, math.nan) for number, unit in terms)
