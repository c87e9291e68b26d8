"""Shows the job's status in TensorBoard."""

from __future__ import annotations

import math
import time

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import CheckpointEvent
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.summaries.event_files import StagedEventWriter

_INTERVAL = 10.0


class StatusSummaries:
    """Writes the status every 10 s, and after each snapshot and commit."""

    def __init__(
        self, progress: JobProgress, connection: Connection, writer: StagedEventWriter
    ) -> None:
        self._progress, self._clock, self._writer = progress, connection.clock, writer
        self._due = self._clock.monotonic() + _INTERVAL
        connection.events.subscribe(CheckpointEvent, self._hear)

    def record(self) -> None:
        status, step = self._progress.status(), self._progress.current_step
        scalars = {
            "pause_seconds": status.pause_seconds,
            "upload_bytes_per_second": status.upload_bytes_per_second,
            "retries": status.retries,
            "queue_depth": len(status.pending_steps),
            "staged_bytes": status.staged_bytes,
            "committed_step": status.committed_step,
            "steps_at_risk": status.steps_at_risk,
        }
        summary = tf.Summary()
        for name, value in scalars.items():
            if value is not None:
                summary.value.add(tag=f"checkpoint/{name}", simple_value=value)
        self._writer.add_event(tf.Event(wall_time=time.time(), step=step, summary=summary))

    def record_if_due(self) -> None:
        if self._clock.monotonic() >= self._due:
            self._due = self._clock.monotonic() + _INTERVAL
            self.record()

    def _hear(self, event: CheckpointEvent) -> None:
        if event.kind == "snapshot":
            self.record()
        elif event.kind == "committed":
            self._due = -math.inf  # Not here, since the publisher's thread must not wait.
