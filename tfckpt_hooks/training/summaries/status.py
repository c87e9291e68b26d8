"""Shows the job's status in TensorBoard."""

from __future__ import annotations

import math
from typing import Callable

from tfckpt_hooks.events import CheckpointEvent, CheckpointStatus
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.storage.connection import Connection

_INTERVAL = 10.0


class StatusSummaries:
    """Writes the status every 10 s, and after each snapshot and commit."""

    def __init__(
        self,
        progress: JobProgress,
        connection: Connection,
        write: Callable[[CheckpointStatus, int], None],
    ) -> None:
        self._progress, self._clock, self._write = progress, connection.clock, write
        self._due = self._clock.monotonic() + _INTERVAL
        connection.events.subscribe(CheckpointEvent, self._hear)

    def record(self) -> None:
        self._write(self._progress.status(), self._progress.current_step)

    def record_if_due(self) -> None:
        if self._clock.monotonic() >= self._due:
            self._due = self._clock.monotonic() + _INTERVAL
            self.record()

    def _hear(self, event: CheckpointEvent) -> None:
        if event.kind == "snapshot":
            self.record()
        elif event.kind == "committed":
            self._due = -math.inf  # Not here, since the publisher's thread must not wait.
