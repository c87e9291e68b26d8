"""`tfckpt push`, `pull` and `copy`."""

from __future__ import annotations

from typing import Any, Sequence

import click

from tfckpt_hooks.api import Run, open_run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, fields
from tfckpt_hooks.formats.names import NO_STEP, split_prefix, step_of
from tfckpt_hooks.operations.results import PushResult
from tfckpt_hooks.policy.units import some_of


@click.command(short_help="Finish a dead job's stage, or commit a checkpoint folder.")
@click.argument("source")
@options.run(deadline="10m")
@options.step("Of a checkpoint folder, commit only this checkpoint.")
@options.stop_job
def push(run: Run, source: str, **flags: Any) -> Report:
    """Commit SOURCE to DIR. If it is interrupted, the same command goes on from there.

    SOURCE is a local folder of checkpoints, or what a dead job staged: its staging_dir, its
    stage, or a checkpoint's folder in that. Beside a live job it refuses, unless given --stop-job.
    """
    result = run.push(source, **flags, progress=progress.display())
    return _report(open_run(source).dir, run.dir, result)


@click.command(short_help="Download a checkpoint to a folder that TensorFlow loads.")
@options.run(deadline="10m")
@click.argument("folder")
@options.step_or_all
@options.stop_job
def pull(run: Run, folder: str, **flags: Any) -> Report:
    """Download DIR's latest checkpoint to FOLDER. If it is interrupted, run it again."""
    result = run.pull(folder, **flags, progress=progress.display())
    return _report(run.dir, open_run(folder).dir, result)


@click.command(short_help="Copy a checkpoint to another run, on the server.")
@options.run(deadline="10m")
@click.argument("dest")
@options.step_or_all
@options.stop_job
def copy(run: Run, dest: str, **flags: Any) -> Report:
    """Copy DIR's latest checkpoint to DEST. Beside a live job there it needs --stop-job."""
    result = run.copy(dest, **flags, progress=progress.display())
    return _report(run.dir, open_run(dest).dir, result)


def _report(source: str, dir: str, result: PushResult) -> Report:
    latest = _numbers([result.latest or ""])
    every = [*result.published, *result.present, *filter(None, [result.latest])]
    is_one_family = len({split_prefix(name)[0] for name in every}) == 1
    by_number = is_one_family and len(_numbers(every)) == len(every)
    lines = [
        f"{heading}: {some_of(_numbers(names) if by_number else names)}."
        for heading, names in [("Added", result.published), ("There already", result.present)]
        if names
    ] or ["Nothing to commit."]
    if result.latest is not None:
        lines.append(f"{dir} is at {f'step {latest[0]}' if by_number else result.latest}.")
    data = {
        "source": source,
        "dir": dir,
        "published": _numbers(result.published),
        "present": _numbers(result.present),
        "latest": latest[0] if latest else None,
        **fields(result, "published_names=published present_names=present latest_name=latest"),
        "problems": result.problems,
    }
    return Report(result.ok, [*lines, *result.problems], data)


def _numbers(names: Sequence[str]) -> list[int]:
    return sorted(step for step in map(step_of, names) if step != NO_STEP)
