"""Copies checkpoints to another run or folder, and commits them there as a push does."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.segments import by_final_file
from tfckpt_hooks.operations.export import require_folder_name
from tfckpt_hooks.operations.push.folder import FolderPush
from tfckpt_hooks.operations.push.source import Source, check_source, choosing_and_holding
from tfckpt_hooks.operations.results import OnProgress, PushResult
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.run.reader import RunReader, reader_of
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import require_restorable
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.transfer.from_run import Pull, ServerCopy
from tfckpt_hooks.transfer.upload import Transfer, Uploader


def copy(
    source: Connection,
    destination: Connection,
    choice: str | None,
    every: bool,
    guard: JobGuard,
    progress: OnProgress,
) -> PushResult:
    origin, target = source.location, destination.location
    require_restorable(target)
    require_folder_name(target)
    if not target.bucket and os.path.isfile(target.path):
        raise SettingError(f"{target} is a file. Give a folder.")
    are_folders = not (origin.bucket or target.bucket)
    if origin == target or (
        are_folders and os.path.realpath(origin.path) == os.path.realpath(target.path)
    ):
        raise SettingError(f"{target} is the run itself. Give another destination.")
    transfer: Transfer = Pull(source, destination)
    if target.bucket and origin.bucket:
        transfer = ServerCopy(source, destination)
    elif target.bucket:
        transfer = Uploader(destination.store, destination.pool, destination.clock)
    with choosing_and_holding(source, reader_of(source), choice, every) as chosen:
        checked = check_source(source, chosen, progress)
        _require_nothing_in_the_way(reader_of(destination), checked)
        with FileLock(Path(target.path)) as lock:
            if not target.bucket:  # Or a second pull would take it over, and both would fail.
                os.makedirs(target.path, exist_ok=True)
                if not lock.try_acquire():
                    raise CheckpointError(
                        f"Another process is downloading to {target}. Wait for it."
                    )
            result = FolderPush(destination, checked, transfer, guard, progress).run()
    return dataclasses.replace(result, problems=chosen.problems)


def _require_nothing_in_the_way(reader: RunReader, source: Source) -> None:
    """Refuses if other files have the names that the copy needs. A push would set them aside."""
    stored, others = reader.read_state(), []
    if (stored.info and not stored.state) or os.path.isdir(reader.url(names.STATE)):
        others.append(names.STATE)
    for staged in source.steps:
        wanted = {file.suffix: file for file in by_final_file(staged.files)}
        files = reader.files_of(staged.save.prefix)
        if not reader.matches(files.get(names.INDEX), staged.index_file):  # Or it is ours to mend.
            others += [
                info.name
                for suffix, info in files.items()
                if suffix not in wanted or not reader.matches(info, wanted[suffix])
            ]
    if others:
        raise CheckpointError(
            f"{reader.url(others[0])} is in the way, and holds something else, so nothing was "
            "copied. Choose another destination."
        )
