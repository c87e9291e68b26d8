"""A job's journal: one checked JSON record to a line. Its times are seconds since the launch."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple, get_args

from tfckpt_hooks.events import Activity, JobEnded
from tfckpt_hooks.formats import records
from tfckpt_hooks.formats.records import count, optional_count, require, text
from tfckpt_hooks.policy.goodput import Span

MAX_COMMITS = 20  # In one span.
MAX_ERROR_LENGTH = 500
_LINE = re.compile(rb"^\{.{40,8000}\}(?=\r?$)", re.MULTILINE)
_KINDS = {*get_args(Activity), "outage"}
_LATEST_TIME = 1e11


class Sighting(NamedTuple):
    """The last heartbeat of a job, which may be later than the last line of its journal."""

    host: str
    pid: int
    time: float  # On the bucket's clock.
    step: int | None
    state: str
    error: str


class Start(NamedTuple):
    """The first line, written once the job has taken the run over."""

    host: str
    pid: int
    launched: float  # On the bucket's clock.
    took_over: float
    step: int | None
    continues: bool  # Its process has trained before.
    before: Sighting | None  # Of the job before it on this machine.


@dataclasses.dataclass
class Journal:
    """What could be read of one."""

    start: Start | None = None
    spans: list[Span] = dataclasses.field(default_factory=list)
    end: JobEnded | None = None
    is_damaged: bool = False


def serialize(entry: Start | Span | JobEnded) -> bytes:
    kind = {Start: "start", Span: "span", JobEnded: "end"}[type(entry)]
    fields = {kind: _rounded(entry)}
    return records.encode(**fields, check=records.checksum(fields)) + b"\n"


def parse(data: bytes, url: str) -> Journal:
    """Parses a journal, and passes over lines that are torn, changed, or not ours."""
    journal, lines = Journal(), 0
    for line in _LINE.finditer(data.lstrip(b"\xef\xbb\xbf")):
        entry = records.decode(line[0], _build, url)
        lines += entry is not None
        if isinstance(entry, Start):
            journal.start = entry
        elif isinstance(entry, JobEnded):
            journal.end = entry
        elif entry and entry.end >= (journal.spans[-1].end if journal.spans else 0):
            journal.spans.append(entry)
    journal.is_damaged = lines != data.strip().count(b"\n") + 1 or journal.start is None
    return journal


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(one) for key, one in value.items()}
    if isinstance(value, (tuple, list)):
        return [_rounded(one) for one in value]
    return round(value, 3) if isinstance(value, float) else value


def _build(record: dict[str, Any]) -> Start | Span | JobEnded:
    require(record.pop("check") == records.checksum(record))
    if "span" in record:
        end, step, seconds, failing, longest, resumes, commits = record["span"]
        require(seconds.keys() <= _KINDS)
        return Span(
            _time(end),
            optional_count(step),
            {kind: _time(amount) for kind, amount in seconds.items()},
            _time(failing),
            _time(longest),
            bool(resumes),
            [(_time(time), count(committed)) for time, committed in commits],
        )
    if "end" in record:
        state, cause, error = record["end"]
        require(cause is None or text(cause))
        return JobEnded(text(state), cause, text(error))
    host, pid, launched, took_over, step, continues, before = record["start"]
    times = _time(launched), _time(took_over)
    seen = _sighting(*before) if before else None
    return Start(text(host), count(pid), *times, optional_count(step), bool(continues), seen)


def _sighting(host: Any, pid: Any, time: Any, step: Any, state: Any, error: Any) -> Sighting:
    return Sighting(
        text(host), count(pid), _time(time), optional_count(step), text(state), text(error)
    )


def _time(value: Any) -> float:
    require(0 <= value < _LATEST_TIME)
    return float(value)
