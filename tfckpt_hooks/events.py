"""What users are told: the log, events as they happen, and the status on request."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import threading
from typing import Any, Callable, Optional, Tuple

from tfckpt_hooks.errors import escape

logger = logging.getLogger("tfckpt_hooks")
_LEVELS = {
    "retrying": logging.WARNING,
    "dropped": logging.WARNING,
    "lost": logging.WARNING,
    "set_aside": logging.WARNING,
    "failed": logging.ERROR,
}
_RETRY_REPORT_INTERVAL = 30.0
_CALM_SECONDS = 600.0
_LONGEST_BACKOFF = 120.0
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


class EventLog:
    def __init__(
        self,
        now: Callable[[], float],
        listener: Callable[[CheckpointEvent], object] = lambda event: None,
    ) -> None:
        self._now = now
        self._listener = listener
        self._lock = threading.Lock()
        self._retry_reported = -math.inf
        self.retries = 0
        self.last_error: str | None = None  # While requests are failing.
        self.on_retry: Callable[[], None] = lambda: None
        self.describe_stakes: Callable[[float], str] = lambda lasted: ""
        self._failing_since = self._last_retry = -math.inf

    def tell(self, kind: str, message: str, **details: Any) -> None:
        logger.log(_LEVELS.get(kind, logging.INFO), "%s", message)
        self._listener(CheckpointEvent(kind, escape(message), self._now(), **details))

    def note_retry(self, error: Exception) -> None:
        """Counts every retry, but in a storm tells of only one now and then."""
        self.on_retry()
        with self._lock:
            self.retries += 1
            now = self._now()
            if self.last_error is None or now - self._last_retry > _CALM_SECONDS:
                self._failing_since = now
            self.last_error, self._last_retry = str(error), now
            lasted = now - self._failing_since
            if now - self._retry_reported < _RETRY_REPORT_INTERVAL:
                return
            self._retry_reported = now
        cause = _OUR_OBJECT.sub(r"\1", str(error)).rstrip(".")
        self.tell("retrying", f"{cause}. Retrying.{self.describe_stakes(lasted)}")

    def failing_for(self) -> float:
        """Returns for how long requests have been retried without one getting through."""
        now = self._now()
        is_failing = self.last_error is not None and now - self._last_retry < _LONGEST_BACKOFF
        return now - self._failing_since if is_failing else 0.0

    def note_recovery(self) -> None:
        """A request that had failed has got through."""
        self.last_error = None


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
