"""What the writer tells its user: events as they happen, and its status on request."""

from __future__ import annotations

import dataclasses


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
    step: int | None = None
    path: str | None = None
    size: int | None = None
    seconds: float | None = None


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

    committed_step: int | None = None
    pending_steps: tuple[int, ...] = ()
    steps_at_risk: int = 0
    staged_bytes: int = 0
    pause_seconds: float = 0.0
    upload_bytes_per_second: float = 0.0
    retries: int = 0
    error: str | None = None
