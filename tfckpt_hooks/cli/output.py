"""Prints results to stdout and the rest to stderr, and escapes both."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import sys
import threading
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, TextIO

from tfckpt_hooks.errors import escape
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds

_ERASE_LINE = "\r\x1b[K"
_stderr_lock = threading.Lock()
bar_is_showing = threading.Event()


class Report(NamedTuple):
    """What a command found or did, for people and for `--json`."""

    ok: bool
    lines: list[str]
    data: dict[str, Any]


def print_lines(lines: Iterable[str]) -> None:
    _write(sys.stdout, (f"{escape(line)}\n" for line in lines))


def print_json(data: dict[str, Any]) -> None:
    _write(sys.stdout, f"{json.dumps(data, indent=2)}\n".splitlines(keepends=True))


def note(line: str) -> None:
    """Prints a line on stderr. Work goes on even if nobody reads that any more."""
    with _stderr_lock, contextlib.suppress(OSError):
        _write(sys.stderr, [f"{_ERASE_LINE if bar_is_showing.is_set() else ''}{escape(line)}\n"])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lays rows out, with every column but the last right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]


def age(seconds: float) -> str:
    return format_seconds(round(seconds))


def score_text(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in scores.items())


def score_data(scores: Mapping[str, float]) -> dict[str, float | None]:
    """Returns scores for JSON, which has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def fields(record: object, keys: str) -> dict[str, Any]:
    """Returns a record's fields for JSON. "prefix=name" gives the field `name` the key "prefix"."""
    pairs = (key.partition("=") for key in keys.split())
    return {key: getattr(record, field or key) for key, _, field in pairs}


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    handler, level, propagate = _NoteHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A library's root handler would print each line again, unescaped.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _write(stream: TextIO, pieces: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    for piece in pieces:
        stream.write(piece.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
