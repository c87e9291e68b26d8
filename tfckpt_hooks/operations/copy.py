"""Copies checkpoints to another run or folder, and commits them there as a push does."""

from __future__ import annotations

import os

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.operations.push.folder import FolderPush
from tfckpt_hooks.operations.push.source import check_source, choose
from tfckpt_hooks.operations.results import OnProgress, PushResult
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import require_restorable
from tfckpt_hooks.transfer.from_run import Pull, ServerCopy
from tfckpt_hooks.transfer.upload import Transfer, Uploader


def copy(
    source: Connection,
    destination: Connection,
    choice: str | None,
    every: bool,
    progress: OnProgress,
) -> PushResult:
    origin, target = source.location, destination.location
    require_restorable(target)
    are_folders = not (origin.bucket or target.bucket)
    if origin == target or (
        are_folders and os.path.realpath(origin.path) == os.path.realpath(target.path)
    ):
        raise SettingError(f"{target} is the run itself. Give another destination.")
    reader = RunReader(source.store, source.open_folder)
    checked = check_source(source, reader, choose(reader, origin, choice, every), progress)
    transfer: Transfer = Pull(source, destination)
    if target.bucket and origin.bucket:
        transfer = ServerCopy(source, destination)
    elif target.bucket:
        transfer = Uploader(destination.store, destination.pool, destination.clock)
    its_reader = RunReader(destination.store, destination.open_folder)
    stored = its_reader.read_state()
    if stored.info and not stored.state:
        raise CheckpointError(
            f"{its_reader.url(stored.info.name)} is in the way, and is no state file: "
            f"{stored.problem}. Choose another destination."
        )
    return FolderPush(destination, its_reader, checked, transfer, progress).run()
