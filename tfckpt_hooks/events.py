"""The typed events by which a job's parts tell each other and the user, and the log."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import threading
from typing import Any, Callable, Literal, NamedTuple, Optional, Protocol, Tuple, TypeVar

from tfckpt_hooks.errors import escape

Event = TypeVar("Event")
Activity = Literal["startup", "restore", "training", "saving", "evaluating", "ending"]
EndCause = Literal["signal", "diverged", "taken_over", "refused", "bucket", "error"]

logger = logging.getLogger("tfckpt_hooks")
_LEVELS = {
    "retrying": logging.WARNING,
    "dropped": logging.WARNING,
    "lost": logging.WARNING,
    "set_aside": logging.WARNING,
    "failed": logging.ERROR,
}
_RETRY_REPORT_INTERVAL = 30.0
_OUR_OBJECT = re.compile(r"(/)\.tfckpt/[^\s:]*")


@dataclasses.dataclass(frozen=True)
class CheckpointEvent:
    """Passed to `on_event`. Later releases may add kinds and fields.

    Attributes:
        kind: "snapshot", "staged", "committed", "retired", "retrying", "dropped", "lost",
            "set_aside" or "failed".
        message: The line that was logged.
        time: Seconds since the epoch.
        step: The global step concerned, if any.
        path: For "committed", the checkpoint to restore; for "staged", its folder in the stage.
        size: For "staged" and "committed", the checkpoint's bytes.
        seconds: For "snapshot", the pause; for "staged" and "committed", the time since it.
    """

    kind: str
    message: str
    time: float
    step: Optional[int] = None
    path: Optional[str] = None
    size: Optional[int] = None
    seconds: Optional[float] = None


@dataclasses.dataclass(frozen=True)
class CheckpointStatus:
    """Returned by `status()`. Later releases may add fields.

    Attributes:
        committed_step: The newest step in the bucket, or None.
        pending_steps: Steps saved and not yet committed, oldest first.
        steps_at_risk: Training steps that would be redone if this machine vanished now.
        staged_bytes: What the stage holds on local disk.
        pause_seconds: How long the last save held training up.
        upload_bytes_per_second: The speed of the current upload, or else the last.
        retries: Failed requests that were tried again, since `train()` began.
        error: Why the writer stopped, if it did.
    """

    committed_step: Optional[int] = None
    pending_steps: Tuple[int, ...] = ()
    steps_at_risk: int = 0
    staged_bytes: int = 0
    pause_seconds: float = 0.0
    upload_bytes_per_second: float = 0.0
    retries: int = 0
    error: Optional[str] = None


class Retried(NamedTuple):
    """A request has failed, and will be tried again."""

    error: str
    failing_for: float  # Seconds since a failed request last got through.


class StagedStepLost(NamedTuple):
    """A checkpoint's files have gone from the stage or the bucket before its commit."""

    step: int


class ActivityChanged(NamedTuple):
    """The training thread has turned to something else."""

    activity: Activity


class StepEnded(NamedTuple):
    """A training step is over, or a TPU's loop of them."""

    step: int


class JobEnded(NamedTuple):
    """A `train()` call is over."""

    state: str  # "finished", "stopped" or "failed".
    cause: Optional[EndCause] = None  # Unless it has finished.
    error: str = ""


class EventLog:
    """Hands each event to those who have subscribed to its type, on the thread that publishes."""

    def __init__(self, clock: _Clock) -> None:
        self._clock = clock
        self._subscribers: dict[type, list[Callable[[Any], object]]] = {}
        self._lock = threading.Lock()
        self._retry_reported = -math.inf

    def subscribe(self, kind: type[Event], callback: Callable[[Event], object]) -> None:
        self._subscribers.setdefault(kind, []).append(callback)

    def publish(self, event: object) -> None:
        for callback in self._subscribers.get(type(event), ()):
            callback(event)

    def tell(self, kind: str, message: str, **details: Any) -> None:
        """Logs a line, and publishes it as a CheckpointEvent."""
        logger.log(_LEVELS.get(kind, logging.INFO), "%s", message)
        self.publish(CheckpointEvent(kind, escape(message), self._clock.time(), **details))

    def tell_of_retries(self, describe_stakes: Callable[[float], str] = lambda lasted: "") -> None:
        """Tells of retries from now on. In a storm it tells of only one every 30 s."""

        def hear(retried: Retried) -> None:
            with self._lock:
                if self._clock.monotonic() - self._retry_reported < _RETRY_REPORT_INTERVAL:
                    return
                self._retry_reported = self._clock.monotonic()
            cause = _OUR_OBJECT.sub(r"\1", retried.error).rstrip(".")
            self.tell("retrying", f"{cause}. Retrying.{describe_stakes(retried.failing_for)}")

        self.subscribe(Retried, hear)


class _Clock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...


def _tag_and_escape(record: logging.LogRecord) -> bool:
    """Names the package in each line, and keeps text from a bucket from steering a terminal."""
    record.filename = f"{logger.name}/{record.filename}"  # absl shows the file, not the logger.
    record.msg, record.args = escape(record.getMessage()), ()
    return True


logger.addFilter(_tag_and_escape)
_silence = logging.NullHandler()  # Or Python would print the warnings of a `Run`.
logger.addHandler(_silence)


def make_visible() -> None:
    """Makes "staged" and "committed" show in a script that never set logging up."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.removeHandler(_silence)
    if not logger.hasHandlers():
        logger.addHandler(_Fallback())


class _Fallback(logging.Handler):
    """Prints until the root logger gets a handler, which absl adds at its first message."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            stream = logging.StreamHandler()
            stream.setFormatter(logging.Formatter("%(levelname)s:%(name)s:%(message)s"))
            stream.emit(record)
