"""Looks at this machine's stage for a run, without changing it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.names import INDEX
from tfckpt_hooks.operations.results import StagedInfo, StageInfo
from tfckpt_hooks.publish import recovery
from tfckpt_hooks.run.checkpoint import family
from tfckpt_hooks.run.diagnosis import diagnose
from tfckpt_hooks.run.inventory import Inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location


def find_stage(staging_dir: Path, location: Location) -> Stage | None:
    if location.contains(staging_dir):  # No job stages there.
        return None
    folder = stage_folder(staging_dir, location)
    if staging_dir.name == folder.name and not folder.is_dir():
        folder = staging_dir  # The stage itself, which is what the job's messages name.
    return Stage(folder, Disk()) if folder.is_dir() else None


def describe_stage(stage: Stage, refusals: dict[Path, str]) -> StageInfo:
    with stage.explaining_errors():
        sizes = {staged.save.folder: staged.size for staged in stage.sealed_steps()}
        for path in stage.step_folders():
            with contextlib.suppress(FileNotFoundError):  # Its job may be removing it.
                if path not in sizes and (path / INDEX).is_file():  # Its manifest can be rebuilt.
                    sizes[path] = sum(file.stat().st_size for file in path.iterdir())
        found = (
            StagedInfo(step_in(path), str(path), sizes.get(path), refusals.get(path))
            for path in stage.step_folders()
        )
        return StageInfo(str(stage.folder), stage.is_in_use(), tuple(found))


def find_refusals(stage: Stage, reader: RunReader, inventory: Inventory) -> dict[Path, str]:
    """The folders that neither a restart nor a push would commit, and why."""
    with stage.explaining_errors():
        if not stage.step_folders() or stage.is_in_use():
            return {}
        basename = stage.basename() or inventory.basename
        steps = family(inventory.checkpoints, basename)
        diagnosis = diagnose(reader, inventory.stored, steps, basename)
        run_id = "" if diagnosis.rolled_back else recovery.run_id_of(reader, stage)
        return recovery.plan(reader, stage, diagnosis, run_id, read=False).refused


def warn_of_takeover(location: Location) -> None:
    logger.warning("Taking over %s. A job that is still saving there will stop.", location)
