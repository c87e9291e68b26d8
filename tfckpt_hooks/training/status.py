"""How far training and its saves have come."""

from __future__ import annotations

import dataclasses
from typing import Callable

from tfckpt_hooks.events import CheckpointStatus, logger
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver

_RECORD_INTERVAL = 10.0


@dataclasses.dataclass
class Steps:
    first: int = 0  # Of this session.
    current: int = 0
    furthest: int = 0  # Of all sessions.
    running: int = 0  # How many are in the TPU's loop right now.
    may_save: bool = True  # False within a loop that a restart could not take up.


@dataclasses.dataclass(eq=False)
class StatusBoard:
    """`write(status, step)` puts it in TensorBoard."""

    _background: BackgroundPublisher
    _saver: SnapshotSaver
    _steps: Steps
    _clock: Clock
    _write: Callable[[CheckpointStatus, int], None]

    def __post_init__(self) -> None:
        self._committed, self._recorded = (
            self._background.status().committed_step,
            self._clock.monotonic(),
        )

    @property
    def step(self) -> int:
        return self._steps.current

    def status(self) -> CheckpointStatus:
        staging, status = self._saver.staging_step, self._background.status()
        safe_step = self._steps.first if status.committed_step is None else status.committed_step
        pending = {*status.pending_steps, staging} - {status.committed_step}
        return dataclasses.replace(
            status,
            pending_steps=tuple(sorted(step for step in pending if step is not None)),
            steps_at_risk=max(0, self._steps.current - safe_step),
            pause_seconds=self._saver.pause,
            error=str(self._saver.diverged) if self._saver.diverged else status.error,
        )

    def record(self) -> None:
        self._write(self.status(), self._steps.current)

    def record_if_due(self) -> None:
        committed, now = self._background.status().committed_step, self._clock.monotonic()
        if committed != self._committed or now - self._recorded >= _RECORD_INTERVAL:
            self._committed, self._recorded = committed, now
            self.record()

    def describe_risk(self) -> str:
        """Says what is lost if the machine goes now. It asks neither the bucket nor the disk."""
        steps, committed = self._steps, self._background.status().committed_step
        safe, last = max(steps.first, committed or 0), steps.current + steps.running
        if last <= safe:
            return " No step is at risk."
        return f" Steps {safe + 1} to {last} are at risk until that is committed."

    def report_unsaved_steps(self) -> None:
        steps, committed = self._steps, self._background.status().committed_step
        staged = (staged.save.step for staged in self._background.surviving_steps())
        safe, running = max(steps.first, committed or 0, *staged), steps.running
        if steps.current > safe or running:
            unfinished = f" (the last {running} in a loop that had not ended)" if running else ""
            logger.error(
                "SIGTERM: steps %d to %d are lost%s. A restart goes on from step %d.",
                *(safe + 1, steps.current + running, unfinished, safe),
            )
