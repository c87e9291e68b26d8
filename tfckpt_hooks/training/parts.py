"""The parts of a job that need no graph."""

from __future__ import annotations

from typing import Callable, NamedTuple

from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.journal import JournalWriter
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.save_requests import SaveRequests
from tfckpt_hooks.stage.open_shards import StagedShards
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.callbacks import Callbacks
from tfckpt_hooks.training.restoring.parallel import ParallelRestore
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.training.sigterm import SigtermHandler
from tfckpt_hooks.training.takeover import Takeover


class JobParts(NamedTuple):
    settings: Settings
    connection: Connection
    background: BackgroundPublisher
    progress: JobProgress
    takeover: Takeover
    requests: SaveRequests
    sigterm: SigtermHandler
    restorer: ParallelRestore
    staged_shards: StagedShards
    journal: JournalWriter
    callbacks: Callbacks
    wait_for_commit: Callable[[], bool]
