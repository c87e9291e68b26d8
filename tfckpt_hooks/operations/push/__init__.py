"""Works out whether a source is a dead job's stage or a folder of checkpoints, and hands it on."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.listing import find_stage
from tfckpt_hooks.operations.push.folder import FolderPush
from tfckpt_hooks.operations.push.source import reading_folder
from tfckpt_hooks.operations.results import OnProgress, PushResult
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.stage.stage import Stage, stage_folder
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.transfer.upload import Uploader

_GENERATED_STAGE_NAME = re.compile(r".*-[0-9a-f]{16}")


def find_pushed_stage(source: Location, location: Location, choice: str | None) -> Stage | None:
    """Returns the stage that `source` means, or None for a folder of checkpoints."""
    require_restorable(location)
    stage = _find_stage_at(Path(source.path), location)
    if stage and choice is not None:
        raise SettingError("All of a stage is committed together, so leave --step out.")
    is_inside = not location.bucket and source.contains(Path(location.path))
    if not stage and (is_inside or location.contains(Path(source.path))):
        raise SettingError(f"SOURCE and DIR overlap. Give a DIR that is apart from {source}.")
    return stage


def push_folder(
    source: Connection, run: Connection, choice: str | None, guard: JobGuard, progress: OnProgress
) -> PushResult:
    with reading_folder(source, choice, progress) as checked:
        uploader = Uploader(run.store, run.pool, run.clock)
        return FolderPush(run, checked, uploader, guard, progress).run()


def _find_stage_at(source: Path, location: Location) -> Stage | None:
    """Returns the stage that `source` is or is in, or None to push `source` as a checkpoint."""
    source = Path(os.path.realpath(source))
    is_one_step = source.parent.name == "steps" and _is_stage(source.parent.parent)
    if is_one_step:
        source = source.parent.parent
    elif source.name == "steps" and _is_stage(source.parent):
        source = source.parent
    if _is_stage(source):
        # A renamed stage no longer says whose it is; the check against the run then decides.
        expected = stage_folder(source, location).name
        if source.name != expected and _GENERATED_STAGE_NAME.fullmatch(source.name):
            if is_one_step:
                return None
            raise SettingError(
                f"{source} is the stage of another model_dir than {location}, so nothing was "
                "changed. Give DIR as the job had it; the stage's name begins with a hint. To "
                f"commit one checkpoint to another run, push its folder in {source / 'steps'}."
            )
        return Stage(source, Disk())
    stages = sorted(p.name for p in source.iterdir() if _is_stage(p)) if source.is_dir() else []
    stage = find_stage(source, location) if stages else None
    if stages and not stage:
        raise SettingError(
            f"{source} holds no stage for {location}, so nothing was changed. Give DIR as the job "
            f"had it. Stages there: {some_of(stages)}."
        )
    return stage


def _is_stage(folder: Path) -> bool:
    stage = Stage(folder, Disk())
    try:
        return stage.steps.is_dir() and (stage.side.is_dir() or stage.lock_file.is_file())
    except PermissionError:  # Such as lost+found, on a disk of its own.
        return False
