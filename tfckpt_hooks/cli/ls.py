"""`tfckpt ls`."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory, number_of, take_inventory
from tfckpt_hooks.cli.local_stage import describe_stage, find_refusals, find_stage, stage_lines
from tfckpt_hooks.cli.output import Report, count, note, some_of, table
from tfckpt_hooks.cli.state_check import StateCheck, check_state, repair_command
from tfckpt_hooks.formats.names import prefix_of
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import Pins
from tfckpt_hooks.stage.stage import Stage, step_in
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.retrying import RetriesExhausted
from tfckpt_hooks.storage.store import Store

_MARKS = ("latest", "pinned", "retiring")
_DEADLINE = 20.0
_DEADLINE_WITH_A_STAGE = 2.0  # In an outage, the stage is what the caller wants to see.
_MOST_PAGES = 20  # Of the folders below DIR, which may hold a whole data set.


@click.command(short_help="List the checkpoints, and what is still staged here.")
@options.directory
@options.staging_dir(must_exist=True)
@options.common(deadline=None)
def ls(
    location: Location, staging_dir: Path, deadline: float | None, user_project: str | None
) -> Report:
    """List the checkpoints in DIR, and what is still staged on this machine.

    "whole" here means that all of a step's files are there. `verify` checks their contents.
    A request is retried for 20 s by default, or for 2 s if there is a stage to show.
    """
    stage = find_stage(staging_dir, location)
    staged = describe_stage(stage) if stage else None
    has_news = bool(staged and (staged["steps"] or staged["in_use"]))
    deadline = deadline or (_DEADLINE_WITH_A_STAGE if has_news else _DEADLINE)
    try:
        with Connection(location, deadline, user_project, integrity.SIZES) as connection:
            return _list(connection, stage, staged)
    except RetriesExhausted as error:
        if staged is None or not has_news:
            raise
        message = f"{error}. Only the stage is shown; to wait longer, use --deadline."
        note(f"error: {message}")
        data = {
            "dir": str(location),
            "stage": staged,
            "error": {"kind": "fault", "message": message},
        }
        return Report(False, stage_lines(staged, {}, location), data)


def _list(connection: Connection, stage: Stage | None, staged: dict[str, Any] | None) -> Report:
    location, inventory = connection.location, take_inventory(connection)
    if staged is None:
        inventory.require_run()
    check = check_state(connection.examiner, inventory)
    steps = _describe_steps(inventory, check, Pins(connection.store))
    folder_size, is_exact = _measure_folder(connection.store, inventory)
    handles = [inventory.handle(checkpoint) for checkpoint in inventory.checkpoints]

    problems = [check.problem] if check.problem else []
    partial = [h for h, step in zip(handles, steps) if not (step["whole"] or step["retiring"])]
    if partial:
        problems.append(f"Steps that are not whole: {some_of(partial)}.")
    lines = [f"{location} has no step of its own."]
    if steps:
        total = format_size(sum(step["size"] for step in steps))
        in_all = f"{'' if is_exact else 'over '}{format_size(folder_size)}"
        summary = f"{count(len(steps), 'step')}, {total}. The whole folder holds {in_all}."
        lines = [*_table(handles, steps), summary]
    if check.elsewhere:
        lines.append(f"It starts from {check.elsewhere}.")
    if check.named and check.named.verdict.unknown and not check.problem:
        lines.append(f"Not checked: {check.named.verdict.unknown}.")
    if stage and staged:
        refusals = find_refusals(stage, connection.examiner, inventory)
        staged["disowned"] = sorted(map(step_in, refusals))
        lines += stage_lines(staged, refusals, location)
    lines += problems
    command = repair_command(inventory, check, {s["prefix"] for s in steps if s["whole"]})
    if problems and command:
        lines.append(f"Unless a job is saving right now: {command}")
    data = {
        "dir": str(location),
        "basename": inventory.basename,
        "steps": steps,
        "folder_size": folder_size,
        "starts_from": check.elsewhere,
        "stage": staged,
        "problems": problems,
    }
    return Report(not problems, lines, data)


def _describe_steps(inventory: Inventory, check: StateCheck, pins: Pins) -> list[dict[str, Any]]:
    state, retiring = inventory.stored.state, inventory.retiring
    saved = dict(zip(map(prefix_of, state.paths), state.timestamps)) if state else {}
    latest = None if check.elsewhere else inventory.latest_prefix
    latest_loads = check.named is None or check.named.verdict.may_load
    return [
        {
            "step": number_of(step),
            "prefix": step.prefix,
            "format": "V1" if step.is_v1 else "V2",
            "size": step.size,
            "saved": saved.get(step.prefix, step.updated),
            "updated": step.updated,
            "shards": step.shard_count,
            "whole": step.has_all_files and (step.prefix != latest or latest_loads),
            "latest": step.prefix == latest,
            "pinned": step.prefix in pins,
            "retiring": step.prefix in retiring,
        }
        for step in inventory.checkpoints
    ]


def _measure_folder(store: Store, inventory: Inventory) -> tuple[int, bool]:
    """Its bytes, and whether those are all."""
    every = itertools.chain.from_iterable(store.pages(folder, True) for folder in inventory.folders)
    pages = list(itertools.islice(every, _MOST_PAGES + 1))
    below = sum(info.size for page in pages for info in page.objects)
    return inventory.size + below, len(pages) <= _MOST_PAGES


def _table(handles: list[str], steps: list[dict[str, Any]]) -> list[str]:
    now = time.time()
    rows = [["step", "size", "age", "shards", "state"]]
    for handle, step in zip(handles, steps):
        state = "V1 format" if step["format"] == "V1" else "whole" if step["whole"] else "partial"
        age = format_seconds(max(0, round(now - step["saved"])))
        marks = ", ".join([state, *(mark for mark in _MARKS if step[mark])])
        rows.append([handle, format_size(step["size"]), age, str(step["shards"] or "?"), marks])
    return table(rows)
