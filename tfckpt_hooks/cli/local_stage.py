"""Looks at this machine's stage for a run, without changing it."""

from __future__ import annotations

import fcntl
from pathlib import Path

from tfckpt_hooks.publish.stage import Stage, stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location


def find_stage(staging_dir: Path, location: Location) -> Stage | None:
    if location.contains(staging_dir):  # No job stages there.
        return None
    folder = stage_folder(staging_dir, location)
    if staging_dir.name == folder.name and not folder.is_dir():
        folder = staging_dir  # The stage itself, which is what the job's messages name.
    return Stage(folder, Disk()) if folder.is_dir() else None


def is_held(stage: Stage) -> bool:
    """Whether a live job uses it. StageLock would write to the lock file to find out."""
    try:
        with open(stage.lock_file, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
