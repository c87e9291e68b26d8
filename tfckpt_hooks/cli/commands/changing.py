"""`tfckpt repair`, `gc`, `push`, `pin` and `unpin`."""

from __future__ import annotations

from typing import Any, Sequence

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, age, fields, note, table
from tfckpt_hooks.formats.names import NO_STEP, split_prefix, step_of
from tfckpt_hooks.operations.results import PinResult, PushResult
from tfckpt_hooks.policy.units import count, format_size, some_of


@click.command(short_help="Rebuild the state file, or roll back to a step.")
@options.run(deadline="2m")
@options.step("Make this checkpoint the latest. It must be whole.")
@click.option("--last-finite", is_flag=True, help="Go back to the newest without NaN or infinity.")
@options.yes
@options.stop_job
@options.staging_dir
def repair(step: str | None, last_finite: bool, yes: bool, stop_job: bool, **where: Any) -> Report:
    """Mend a state file that TensorFlow cannot load from, or make it name checkpoint N.

    Checkpoints that are damaged or rolled back move under .tfckpt/aside/. Nothing is deleted.
    Beside a live job it refuses, unless given --stop-job.
    """
    with open_run(**where) as run:
        plan = run.plan_repair(step, last_finite=last_finite, progress=progress.display())
        if yes and plan.actions:
            plan = plan.apply(stop_job=stop_job, progress=progress.display())
    if plan.obstacle:
        note(f"warning: {plan.obstacle}")
    if plan.actions:
        lines = [*plan.problems, "Done:" if plan.applied else "Plan:"]
        lines += [f"  {action}" for action in plan.actions]
    elif plan.latest_name is None:
        lines = ["Nothing to repair: these checkpoints are loaded by name, without a state file."]
    else:
        verdict = f"and {plan.unchecked}" if plan.unchecked else "which is whole"
        lines = [f"Nothing to repair: the state file names {plan.latest_name}, {verdict}."]
    is_pending = plan.actions and not plan.applied
    if is_pending:
        lines.append("Nothing was changed. Add --yes to do this.")
    data = {
        "dir": run.dir,
        "damaged": [
            {**fields(d, "step prefix=name"), "problem": d.problems[0]} for d in plan.damaged
        ],
        **fields(plan, "applied latest=latest_step latest_name problems rolled_back disowned"),
    }
    return Report(not is_pending, lines, data)


@click.command(short_help="Delete abandoned parts and _temp folders.")
@options.run(deadline="2m")
@options.duration("--older-than", "24h", "Keep what was touched within this time.", zero=True)
@options.yes
@options.staging_dir
def gc(older_than: float, yes: bool, **where: Any) -> Report:
    """Delete what dead saves left in DIR: uploaded parts, and TensorFlow's _temp folders.

    It keeps checkpoints, set-aside files, pins, and parts that a stage on this machine needs.
    """
    with open_run(**where) as run:
        plan = run.plan_gc(older_than=older_than)
        if yes:
            plan = plan.apply(progress=progress.display())
    rows = [[format_size(one.size), age(one.age), one.name] for one in plan.garbage]
    lines = table([["size", "age", "name"], *rows]) if rows else []
    lines += [f"Keeping {one.name}: {one.kept_because}." for one in plan.kept]
    amount = f"{format_size(plan.size)} in {count(len(rows), 'leftover')}"
    outcome = f"Freed {amount}." if yes else f"Nothing was changed. Add --yes to free {amount}."
    data = {
        "dir": run.dir,
        "garbage": [fields(one, "name size updated") for one in plan.garbage],
        "kept": [fields(one, "name reason=kept_because") for one in plan.kept],
        **fields(plan, "applied size"),
    }
    return Report(True, [*lines, outcome if rows else "Nothing to delete."], data)


@click.command(short_help="Finish a dead job's stage, or commit a checkpoint folder.")
@click.argument("source")
@options.run(deadline="10m")
@options.step("Of a checkpoint folder, commit only this checkpoint.")
@options.stop_job
def push(source: str, step: str | None, stop_job: bool, **where: Any) -> Report:
    """Commit SOURCE to DIR. If it is interrupted, the same command goes on from there.

    SOURCE is a local folder of checkpoints, or what a dead job staged: its staging_dir, its
    stage, or a checkpoint's folder in that. Beside a live job it refuses, unless given --stop-job.
    """
    with open_run(**where) as run:
        result = run.push(source, step, stop_job=stop_job, progress=progress.display())
    return report_copied(open_run(source).dir, run.dir, result)


def report_copied(source: str, dir: str, result: PushResult) -> Report:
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


@click.command(short_help="Keep a checkpoint from being deleted.")
@options.run(deadline="20s")
@click.argument("step")
def pin(step: str, **where: Any) -> Report:
    """Keep STEP, a number or a name, from retention, also that of a job which is running now."""
    with open_run(**where) as run:
        result = run.pin(step)
    return _report_pin(run.dir, result, "is pinned" if result.changed else "was pinned already")


@click.command(short_help="Let retention delete a checkpoint again.")
@options.run(deadline="20s")
@click.argument("step")
def unpin(step: str, **where: Any) -> Report:
    """Remove the pin of STEP, so that a job's retention may delete it."""
    with open_run(**where) as run:
        result = run.unpin(step)
    verdict = "is no longer pinned" if result.changed else "was not pinned"
    return _report_pin(run.dir, result, verdict)


def _report_pin(dir: str, result: PinResult, verdict: str) -> Report:
    label = f"Step {result.step}" if result.label == f"step {result.step}" else result.label
    data = {"dir": dir, **fields(result, "step pinned changed")}
    return Report(True, [f"{label} {verdict}."], data)


def _numbers(names: Sequence[str]) -> list[int]:
    return sorted(step for step in map(step_of, names) if step != NO_STEP)
