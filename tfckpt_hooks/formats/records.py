"""Encodes and decodes our JSON records, and defines those under `.tfckpt/`."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from typing import Any, Callable, Mapping, NamedTuple, TypeVar

from tfckpt_hooks.errors import NewerFormat, SettingError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.retention import Retention, SaverRetention

T = TypeVar("T")
MAX_RECORD_BYTES = 2**20
MAX_OWNER_BYTES = 2**16
RUNNING, FINISHED, STOPPED, FAILED = "running", "finished", "stopped", "failed"
START_VARIABLE = "TFCKPT_START_ID"
HEARTBEAT_SECONDS = 15.0
LATE_SECONDS = HEARTBEAT_SECONDS + 5  # A younger heartbeat shows that its job lives.
OVERDUE_SECONDS = 120.0

_FORMAT = 1
_MAX_NAME_LENGTH = 500
_GARBLED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def encode(**fields: object) -> bytes:
    return json.dumps({"format": _FORMAT, **fields}).encode()


def decode(
    data: bytes, build: Callable[[dict[str, Any]], T], what: object, limit: int = MAX_RECORD_BYTES
) -> T | None:
    """Returns what `build` makes of the record, or None if it is garbled or over the limit."""
    try:
        require(len(data) <= limit)  # Parsed JSON can take thirty times its size.
        record = dict(json.loads(data, parse_int=_short_int))
        if record["format"] > _FORMAT:
            raise NewerFormat(f"{what} was written by a newer tfckpt-hooks. Upgrade the package.")
        return build(record)
    except _GARBLED:
        return None


def checksum(fields: Mapping[str, object]) -> int:
    return crc.crc32c(json.dumps({"format": _FORMAT, **fields}, sort_keys=True).encode())


def require(is_sound: object) -> None:
    """Ends a `build` that has found its record garbled."""
    if not is_sound:
        raise ValueError


def text(value: Any) -> str:
    require(isinstance(value, str))
    return str(value)


def count(value: Any, least: int = 0) -> int:
    require(type(value) is int and least <= value < 2**63)
    return int(value)


def seconds(value: Any) -> float:
    require(math.isfinite(float(value)))
    return float(value)


def identifier(value: Any) -> str:
    require(re.fullmatch(r"[\w-]{1,64}", value))
    return str(value)


def optional_count(value: Any) -> int | None:
    return None if value is None else count(value)


def _short_int(digits: str) -> int:
    require(len(digits) <= 400)  # int() takes quadratic time.
    return int(digits)


class Owner(NamedTuple):
    """The job that has taken a run over."""

    run_id: str  # Empty if it fails its check.
    writer: str
    host: str
    pid: int | str


def serialize_owner(owner: Owner) -> bytes:
    return encode(**owner._asdict(), check=crc.crc32c(owner.run_id.encode()))


def parse_owner(data: bytes, url: str) -> Owner | None:
    def build(record: dict[str, Any]) -> Owner:
        run_id = identifier(record["run_id"])
        check = crc.crc32c(run_id.encode())
        who = (str(record.get(key, "?"))[:100] for key in ("writer", "host", "pid"))
        return Owner(run_id if record.get("check", check) == check else "", *who)

    return decode(data, build, url, MAX_OWNER_BYTES)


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
    job_id: str = ""
    cause: str | None = None  # Of its end, such as "diverged".
    max_steps: int | None = None
    still_for: float = 0.0  # Since its last step, evaluation or wait for the bucket.
    patience: float = 0.0  # The `still_for` that would be a hang, or 0 if it does not say.
    grace_left: float = 0.0  # Until it exits, once it has had SIGTERM.
    start_id: str = ""  # From START_VARIABLE, by which `tfckpt run` knows its own job.


def serialize_heartbeat(beat: Heartbeat) -> bytes:
    record = beat._asdict()
    if beat.retention:
        rules = dataclasses.asdict(beat.retention.rules) if beat.retention.rules else None
        record["retention"] = {"keep_last": beat.retention.max_to_keep, "rules": rules}
    return encode(**record)


def parse_heartbeat(data: bytes) -> Heartbeat | None:
    def build(record: dict[str, Any]) -> Heartbeat:
        require(record["state"] in (RUNNING, FINISHED, STOPPED, FAILED))
        kept, error = record["retention"], record["error"]
        rules = Retention(**kept["rules"]) if kept and kept["rules"] else None
        return Heartbeat(
            state=record["state"],
            host=text(record["host"]),
            pid=count(record["pid"]),
            time=seconds(record["time"]),
            step=optional_count(record["step"]),
            committed_step=optional_count(record["committed_step"]),
            pending_steps=tuple(map(count, record["pending_steps"])),
            steps_at_risk=count(record["steps_at_risk"]),
            error=None if error is None else text(error),
            retention=SaverRetention(count(kept["keep_last"]), rules=rules) if kept else None,
            stage=text(record.get("stage", "")),
            job_id=text(record.get("job_id", "")),
            cause=None if record.get("cause") is None else text(record["cause"]),
            max_steps=optional_count(record.get("max_steps")),
            still_for=seconds(record.get("still_for", 0)),
            patience=seconds(record.get("patience", 0)),
            grace_left=seconds(record.get("grace_left", 0)),
            start_id=text(record.get("start_id", "")),
        )

    return decode(data, build, "The run's status")


def serialize_scores(scores: Mapping[str, float]) -> bytes:
    # JSON has no NaN or infinity, so those are text.
    data = encode(scores={n: v if math.isfinite(v) else str(v) for n, v in scores.items()})
    if len(data) > MAX_RECORD_BYTES:
        raise SettingError("A checkpoint's scores must fit in 1 MiB. Record fewer.")
    return data


def parse_scores(data: bytes) -> dict[str, float]:
    what = "A checkpoint's record of scores"
    return decode(data, lambda record: check_scores(record["scores"]), what) or {}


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
