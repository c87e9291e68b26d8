"""The one record of how far a job and its saves have come."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Iterator

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import Activity, ActivityChanged, CheckpointStatus, EventLog, logger
from tfckpt_hooks.publish.background import BackgroundPublisher


@dataclasses.dataclass(eq=False)
class JobProgress:
    """Records how far a job is. Training writes it, and any thread may read it without I/O."""

    job_id: str
    _background: BackgroundPublisher
    _events: EventLog
    activity: Activity = "startup"
    max_steps: int | None = None  # If `train()` was given it.
    has_begun: bool = False  # A session has started, so the steps below are known.
    first_step: int = 0  # Of this session.
    current_step: int = 0
    furthest_step: int = 0  # Of all sessions.
    running_steps: int = 0  # How many are in the TPU's loop right now.
    may_save: bool = True  # False within a loop that a restart could not take up.
    staging_step: int | None = None  # Of the snapshot that is on its way to the stage.
    pause: float = 0.0  # For the last snapshot.
    diverged: CheckpointError | None = None

    @property
    def step(self) -> int | None:
        return self.current_step if self.has_begun else None

    def begin(self, activity: Activity) -> None:
        if activity != self.activity:
            self.activity = activity
            self._events.publish(ActivityChanged(activity))

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self.activity
        self.begin(activity)
        try:
            yield
        finally:
            if self.activity == activity:
                self.begin(before)

    def status(self) -> CheckpointStatus:
        staging = None if self.diverged else self.staging_step
        status = self._background.status()
        safe_step = self.first_step if status.committed_step is None else status.committed_step
        pending = {*status.pending_steps, staging} - {status.committed_step}
        return dataclasses.replace(
            status,
            pending_steps=tuple(sorted(step for step in pending if step is not None)),
            steps_at_risk=max(0, self.current_step - safe_step),
            pause_seconds=self.pause,
            error=str(self.diverged) if self.diverged else status.error,
        )

    def describe_risk(self) -> str:
        """Says what is lost if the machine goes now."""
        safe = max(self.first_step, self._background.status().committed_step or 0)
        last = self.current_step + self.running_steps
        if last <= safe:
            return " No step is at risk."
        return f" Steps {safe + 1} to {last} are at risk until that is committed."

    def report_unsaved_steps(self) -> None:
        """Logs the steps that are neither committed nor staged, at an exit after SIGTERM."""
        committed, running = self._background.status().committed_step, self.running_steps
        staged = (staged.save.step for staged in self._background.surviving_steps())
        safe = max(self.first_step, committed or 0, *staged)
        if self.current_step > safe or running:
            unfinished = f" (the last {running} in a loop that had not ended)" if running else ""
            logger.error(
                "SIGTERM: steps %d to %d are lost%s. A restart goes on from step %d.",
                *(safe + 1, self.current_step + running, unfinished, safe),
            )
