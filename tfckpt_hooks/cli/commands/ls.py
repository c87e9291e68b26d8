"""`tfckpt ls`."""

from __future__ import annotations

import shlex
from typing import Any

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.output import Report, age, fields, note, score_data, score_text, table
from tfckpt_hooks.errors import RetriesExhausted
from tfckpt_hooks.operations.results import CheckpointInfo, Listing, StageInfo
from tfckpt_hooks.policy.units import count, format_size, some_of

_DEADLINE = 20.0
_DEADLINE_WITH_A_STAGE = 2.0  # In an outage, the stage is what the caller wants to see.
_LISTED = "step prefix=name format size saved updated shards whole latest pinned retiring kept_for"


@click.command(short_help="List the checkpoints, and what is still staged here.")
@options.where(deadline=None)
@options.staging_dir
def ls(deadline: float | None, **where: Any) -> Report:
    """List the checkpoints in DIR, and what is still staged on this machine.

    It goes by the files' names, so only `verify` can prove that a checkpoint is whole.
    A request is retried for 20 s by default, or for 2 s if there is a stage to show.
    """
    stage = open_run(**where).stage()
    has_news = stage and (stage.checkpoints or stage.in_use)
    deadline = deadline or (_DEADLINE_WITH_A_STAGE if has_news else _DEADLINE)
    with open_run(deadline=deadline, **where) as run:
        try:
            return _report_listing(run.dir, run.listing())
        except RetriesExhausted as error:
            if stage is None or not has_news:
                raise
            message = f"{error}. Only the stage is shown; to wait longer, use --deadline."
    note(f"error: {message}")
    failure = {"kind": "fault", "message": message}
    data = {"dir": run.dir, "stage": _stage_data(stage), "error": failure}
    return Report(False, _stage_lines(run.dir, stage), data)


def _report_listing(dir: str, listing: Listing) -> Report:
    found, stage = listing.checkpoints, listing.stage
    lines = [f"{dir} has no checkpoint of its own."]
    if found:
        total = format_size(sum(one.size for one in found))
        over = "" if listing.folder_size_is_exact else "over "
        lines = table([["step", "size", "age", "shards", "state"], *map(_row, found)])
        in_all = f"The folder holds {over}{format_size(listing.folder_size)} in all."
        lines.append(f"{count(len(found), 'checkpoint')}, {total}. {in_all}")
    if listing.starts_from:
        lines.append(f"It starts from {listing.starts_from}.")
    if listing.unchecked:
        lines.append(f"Not checked: {listing.unchecked}.")
    lines += [*(_stage_lines(dir, stage) if stage else ()), *listing.problems]
    if listing.remedy:
        lines.append(f"Unless a job is saving right now: {listing.remedy}{options.billing()}")
    data = {
        "dir": dir,
        "steps": [{**fields(one, _LISTED), "scores": score_data(one.scores)} for one in found],
        "stage": _stage_data(stage) if stage else None,
        **fields(listing, "basename folder_size starts_from problems"),
    }
    return Report(not listing.problems, lines, data)


def _row(one: CheckpointInfo) -> list[str]:
    state = "partial" if not one.whole else "V1 format" if one.format == "V1" else "whole"
    marks = [*one.kept_for, *(["retiring"] if one.retiring and "best" not in one.kept_for else [])]
    scores = f"; {score_text(one.scores)}" if one.scores else ""
    handle = one.name if one.label == one.name else str(one.step)
    summary = ", ".join([state, *marks]) + scores
    return [handle, format_size(one.size), age(one.age), str(one.shards or "?"), summary]


def _stage_data(stage: StageInfo) -> dict[str, Any]:
    staged = stage.checkpoints
    return {
        **fields(stage, "folder in_use"),
        "steps": [{**fields(one, "step size"), "whole": one.size is not None} for one in staged],
        "disowned": [one.step for one in staged if one.refusal],
    }


def _stage_lines(dir: str, stage: StageInfo) -> list[str]:
    lines = []
    for one in stage.checkpoints:
        size = "not fully written" if one.size is None else format_size(one.size)
        lines.append(f"Staged here: step {one.step}, {size}")
    for reason in sorted({one.refusal for one in stage.checkpoints if one.refusal}):
        refused = [one for one in stage.checkpoints if one.refusal == reason]
        command = shlex.join(["rm", "-r", *(one.folder for one in refused)])
        lines.append(f"No restart commits step {some_of([r.step for r in refused])}: {reason}.")
        lines.append(f"To clear that from the stage: {command}")
    if stage.in_use:
        lines.append(f"A job is running here, with its stage in {stage.folder}.")
    elif any(one.size is not None and not one.refusal for one in stage.checkpoints):
        command = shlex.join(["tfckpt", "push", stage.folder, dir])
        lines.append(
            f"No job holds the stage. Restart the job, or run: {command}{options.billing()}"
        )
    return lines
