"""The listener's settings, checked and in plain units."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, NamedTuple

from tfckpt_hooks.events import CheckpointEvent
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.thresholds import Thresholds
from tfckpt_hooks.storage.connection import Connection, connect
from tfckpt_hooks.storage.location import Location


class Settings(NamedTuple):
    staging_dir: Path
    route: str
    snapshot: bool
    max_staged_bytes: int | None
    when_full: str
    shutdown_grace: float
    retire_grace: float
    user_project: str | None
    save_graph: bool
    on_event: Callable[[CheckpointEvent], object] | None
    retry: RetryPolicy
    rate: RateLimit
    max_loop_time: float | str | None
    after_save: str
    on_nonfinite: str
    on_mismatch: str
    save_every: float | str | None
    retention: Retention | None  # None leaves it to the run.
    thresholds: Thresholds

    def connect(self, location: Location, **how: bool) -> Connection:
        retry, rate, project = self.retry, self.rate, self.user_project
        return connect(location, retry, rate, project, thresholds=self.thresholds, **how)
