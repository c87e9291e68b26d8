"""`tfckpt ls`."""

from __future__ import annotations

import shlex
import time
from pathlib import Path
from typing import Any

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory, size_of, take_inventory, updated_at
from tfckpt_hooks.cli.local_stage import find_stage, is_held
from tfckpt_hooks.cli.output import Report, count, some_of, table
from tfckpt_hooks.cli.state_check import find_seed, find_state_problem
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish.ownership import read_run_id
from tfckpt_hooks.publish.stage import Stage, step_in
from tfckpt_hooks.publish.survey import list_pins
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import Store

_MARKS = ("latest", "pinned", "retiring")


@click.command(short_help="List the steps, and what is still staged here.")
@options.directory
@options.staging_dir(must_exist=True)
@options.common(deadline="20s")
def ls(location: Location, staging_dir: Path, deadline: float, user_project: str | None) -> Report:
    """List the steps in DIR, and what is still staged on this machine.

    "whole" here means that all of a step's files are there. `verify` checks their contents.
    """
    stage = find_stage(staging_dir, location)
    staged = _describe_stage(stage) if stage else None
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection)
        if staged is None:
            inventory.require_run()
        steps = _describe_steps(inventory, list_pins(connection.store))
        seed = find_seed(connection, inventory)
        if stage and staged:
            staged["disowned"] = _find_disowned(stage, connection.store)

    whole = {step["prefix"] for step in steps if step["whole"]}
    state_problem = None if seed else find_state_problem(inventory, whole)
    problems = [state_problem] if state_problem else []
    partial = [step["step"] for step in steps if not (step["whole"] or step["retiring"])]
    if partial:
        problems.append(f"Steps that lack files: {some_of(partial)}.")

    lines = _step_lines(steps) if steps else [f"{location} has no step of its own."]
    if seed:
        lines.append(f"It starts from {seed}.")
    if inventory.other_basenames:
        lines.append(f"Not listed: checkpoints named {some_of(inventory.other_basenames)}.")
    lines += _stage_lines(staged, location) if staged else []
    lines += problems
    if problems:
        lines.append(
            f"Unless a job is saving right now: tfckpt repair {shlex.quote(str(location))}"
        )
    data = {
        "dir": str(location),
        "basename": inventory.basename,
        "steps": steps,
        "starts_from": seed,
        "stage": staged,
        "problems": problems,
    }
    return Report(not problems, lines, data)


def _describe_steps(inventory: Inventory, pins: set[int]) -> list[dict[str, Any]]:
    retiring = inventory.retiring
    return [
        {
            "step": step.step,
            "prefix": step.prefix,
            "size": size_of(step),
            "updated": updated_at(step),
            "shards": step.shard_count,
            "whole": step.has_all_files,
            "latest": step.prefix == inventory.latest_prefix,
            "pinned": step.step in pins,
            "retiring": step.prefix in retiring,
        }
        for step in inventory.steps
    ]


def _describe_stage(stage: Stage) -> dict[str, Any]:
    with stage.explaining_errors():
        sizes = {staged.save.folder: staged.size for staged in stage.sealed_steps()}
        steps = [
            {"step": step_in(path), "size": sizes.get(path), "whole": path in sizes}
            for path in stage.step_folders()
        ]
        return {"folder": str(stage.folder), "in_use": is_held(stage), "steps": steps}


def _find_disowned(stage: Stage, store: Store) -> list[int]:
    with stage.explaining_errors():
        sealed = stage.sealed_steps()
    run_id = read_run_id(store) if sealed else ""
    return [staged.save.step for staged in sealed if staged.run_id != run_id]


def _step_lines(steps: list[dict[str, Any]]) -> list[str]:
    now = time.time()
    rows = [["step", "size", "age", "shards", "state"]]
    for step in steps:
        marks = ["whole" if step["whole"] else "partial", *(mark for mark in _MARKS if step[mark])]
        age = format_seconds(max(0, round(now - step["updated"])))
        size, shards = format_size(step["size"]), str(step["shards"] or "?")
        rows.append([str(step["step"]), size, age, shards, ", ".join(marks)])
    total = format_size(sum(step["size"] for step in steps))
    return [*table(rows), f"{count(len(steps), 'step')}, {total}."]


def _stage_lines(stage: dict[str, Any], location: Location) -> list[str]:
    lines = [
        f"Staged here: step {step['step']}, "
        + (format_size(step["size"]) if step["whole"] else "not fully written")
        for step in stage["steps"]
    ]
    if stage["disowned"]:
        lines.append(
            "Staged before a rollback or wipe, so no restart publishes them: "
            f"{some_of(stage['disowned'])}. They are in {stage['folder']}."
        )
    if stage["in_use"]:
        lines.append(f"A job is running here, with its stage in {stage['folder']}.")
    elif any(s["whole"] and s["step"] not in stage["disowned"] for s in stage["steps"]):
        command = shlex.join(["tfckpt", "push", stage["folder"], str(location)])
        lines.append(f"No job holds the stage. Restart the job, or run: {command}")
    return lines
