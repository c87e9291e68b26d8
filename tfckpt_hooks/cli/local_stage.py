"""Looks at this machine's stage for a run, without changing it."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.cli.output import some_of
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.recovery import judge_stage, run_id_of
from tfckpt_hooks.run.checkpoint import family
from tfckpt_hooks.run.diagnosis import diagnose
from tfckpt_hooks.run.reader import Examiner
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.locks import is_held


def find_stage(staging_dir: Path, location: Location) -> Stage | None:
    if location.contains(staging_dir):  # No job stages there.
        return None
    folder = stage_folder(staging_dir, location)
    if staging_dir.name == folder.name and not folder.is_dir():
        folder = staging_dir  # The stage itself, which is what the job's messages name.
    return Stage(folder, Disk()) if folder.is_dir() else None


def describe_stage(stage: Stage) -> dict[str, Any]:
    """What needs no bucket."""
    with stage.explaining_errors():
        sizes = {staged.save.folder: staged.size for staged in stage.sealed_steps()}
        steps = [
            {"step": step_in(path), "size": sizes.get(path), "whole": path in sizes}
            for path in stage.step_folders()
        ]
        in_use = is_held(stage.lock_file)
    return {"folder": str(stage.folder), "in_use": in_use, "steps": steps, "disowned": []}


def find_refusals(stage: Stage, examiner: Examiner, inventory: Inventory) -> dict[Path, str]:
    """The steps' folders that neither a restart nor a push would publish, and why."""
    with stage.explaining_errors():
        if not stage.step_folders() or is_held(stage.lock_file):
            return {}
        store, basename = examiner.store, stage.basename() or inventory.basename
        diagnosis = diagnose(
            examiner, inventory.stored, family(inventory.checkpoints, basename), basename
        )
        run_id = "" if diagnosis.rolled_back else run_id_of(store, stage)
        return judge_stage(store, stage, diagnosis, run_id, read=False).refused


def stage_lines(stage: dict[str, Any], refusals: dict[Path, str], location: Location) -> list[str]:
    lines = [
        f"Staged here: step {step['step']}, "
        + (format_size(step["size"]) if step["whole"] else "not fully written")
        for step in stage["steps"]
    ]
    for reason in sorted(set(refusals.values())):
        folders = [folder for folder, why in refusals.items() if why == reason]
        lines.append(f"No restart publishes step {some_of([*map(step_in, folders)])}: {reason}.")
        lines.append(
            f"To clear that from the stage: {shlex.join(['rm', '-r', *map(str, folders)])}"
        )
    if stage["in_use"]:
        lines.append(f"A job is running here, with its stage in {stage['folder']}.")
    elif any(s["whole"] and s["step"] not in stage["disowned"] for s in stage["steps"]):
        command = shlex.join(["tfckpt", "push", stage["folder"], str(location)])
        lines.append(f"No job holds the stage. Restart the job, or run: {command}")
    return lines
