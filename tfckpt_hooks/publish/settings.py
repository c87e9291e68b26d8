"""The writer's settings, checked and in plain units."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, NamedTuple

from tfckpt_hooks.events import CheckpointEvent
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retry import RetryPolicy


class WriterSettings(NamedTuple):
    staging_dir: Path
    retry: RetryPolicy
    rate: RateLimit
    max_staged_bytes: int | None = None
    when_full: str = "wait"
    retire_grace: float = 600
    user_project: str | None = None
    on_event: Callable[[CheckpointEvent], object] | None = None
