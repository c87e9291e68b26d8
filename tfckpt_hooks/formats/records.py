"""The small JSON records under `.tfckpt/`: a job's heartbeat, and a checkpoint's scores."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any, Mapping, NamedTuple

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.policy.retention import Retention, SaverRetention

MAX_RECORD_BYTES = 2**20
EMPTY_RECORD = b'{"format": 1}'
RUNNING, FINISHED, STOPPED, FAILED = "running", "finished", "stopped", "failed"
HEARTBEAT_SECONDS = 15.0
OVERDUE_SECONDS = 120.0

_FORMAT = 1
_MAX_NAME_LENGTH = 500
_GARBLED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Heartbeat(NamedTuple):
    state: str
    host: str
    pid: int
    time: float
    step: int | None = None
    committed_step: int | None = None
    pending_steps: tuple[int, ...] = ()
    steps_at_risk: int = 0
    error: str | None = None
    retention: SaverRetention | None = None
    stage: str = ""  # Its folder on `host`, whose lock tells at once whether the job lives.


def serialize_heartbeat(beat: Heartbeat) -> bytes:
    record = {"format": _FORMAT, **beat._asdict()}
    if beat.retention:
        rules = dataclasses.asdict(beat.retention.rules) if beat.retention.rules else None
        record["retention"] = {"keep_last": beat.retention.max_to_keep, "rules": rules}
    return json.dumps(record).encode()


def parse_heartbeat(data: bytes) -> Heartbeat | None:
    """None if it is garbled."""
    try:
        record = _load(data, "The run's status")
        kept, error = record["retention"], record["error"]
        rules = Retention(**kept["rules"]) if kept and kept["rules"] else None
        step, committed = (record[key] for key in ("step", "committed_step"))
        beat = Heartbeat(
            record["state"],
            _of_type(record["host"], str),
            _count(record["pid"]),
            float(record["time"]),
            None if step is None else _count(step),
            None if committed is None else _count(committed),
            tuple(map(_count, record["pending_steps"])),
            _count(record["steps_at_risk"]),
            None if error is None else _of_type(error, str),
            SaverRetention(_count(kept["keep_last"]), rules=rules) if kept else None,
            _of_type(record.get("stage", ""), str),
        )
    except _GARBLED:
        return None
    is_sound = beat.state in (RUNNING, FINISHED, STOPPED, FAILED) and math.isfinite(beat.time)
    return beat if is_sound else None


def serialize_scores(scores: Mapping[str, float]) -> bytes:
    """JSON has no NaN or infinity, so those are text."""
    plain = {name: value if math.isfinite(value) else str(value) for name, value in scores.items()}
    data = json.dumps({"format": _FORMAT, "scores": plain}).encode()
    if len(data) > MAX_RECORD_BYTES:
        raise SettingError("A checkpoint's scores must fit in 1 MiB. Record fewer.")
    return data


def parse_scores(data: bytes) -> dict[str, float]:
    """Empty if they are garbled."""
    try:
        return check_scores(_load(data, "A checkpoint's record of scores")["scores"])
    except _GARBLED:
        return {}


def check_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    checked = {}
    for name, value in scores.items():
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise SettingError(f"A score's name must be text of 1 to 500 characters, not {name!r}.")
        try:
            checked[name] = float(value)
        except _GARBLED:
            raise SettingError(f"The score {name} must be a number, not {value!r}.") from None
    return checked


def _load(data: bytes, what: str) -> dict[str, Any]:
    if len(data) > MAX_RECORD_BYTES:
        raise ValueError(what)
    record = dict(json.loads(data))
    if record["format"] > _FORMAT:
        raise CheckpointError(f"{what} was written by a newer tfckpt-hooks. Upgrade the package.")
    return record


def _of_type(value: Any, wanted: type) -> Any:
    if type(value) is not wanted:
        raise TypeError(value)
    return value


def _count(value: Any) -> int:
    if not 0 <= _of_type(value, int) < 2**63:
        raise ValueError(value)
    return int(value)
