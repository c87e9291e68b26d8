"""Connects the parts that take one job's checkpoints from the stage to the run."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.commit_loop import CommitLoop
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.side_file_sender import SideFileSender
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.publish.stager import Stager
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.transfer.upload import Uploader


class Publishing(NamedTuple):
    reader: RunReader
    stage: Stage
    queue: StageQueue
    uploader: Uploader
    publisher: Publisher
    health: Health
    commits: CommitLoop
    sender: SideFileSender
    background: BackgroundPublisher


def assemble(
    connection: Connection,
    reader: RunReader,
    stage: Stage,
    queue: StageQueue,
    deleters: ThreadPool,
    retire_grace: float,
) -> Publishing:
    """Starts nothing."""
    clock, events, retry = connection.clock, connection.events, connection.retry

    def describe_hang() -> str:
        return f"{queue.describe()}. Check that disk and {connection.location}, and restart."

    uploader = Uploader(connection.store, connection.pool, clock)
    publisher = Publisher(connection, reader, uploader, stage, retire_grace, deleters)
    health = Health(clock, events, retry.deadline, uploader.last_sign, describe_hang)
    commits = CommitLoop(publisher, queue, uploader, health, clock)
    uploader.is_superseded, uploader.on_part = commits.is_superseded, queue.note_progress
    events.on_retry = queue.note_failure
    files = SideFiles(connection, stage, publisher.confirm_ownership, queue.try_charge_side_file)
    sender = SideFileSender(files, clock, publisher.confirm_ownership, health)
    stager = Stager(connection, stage, queue, uploader, health)
    background = BackgroundPublisher(
        connection, stage, queue, uploader, publisher, stager, commits, sender, health
    )
    return Publishing(
        reader, stage, queue, uploader, publisher, health, commits, sender, background
    )
