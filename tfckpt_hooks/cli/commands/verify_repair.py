"""`tfckpt verify` and `repair`."""

from __future__ import annotations

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, fields, note
from tfckpt_hooks.policy.units import count, format_size, some_of


@click.command(short_help="Check the checkpoints against their indexes, and the state file.")
@options.run(deadline="20s")
@options.step("Check only this checkpoint, and not the state file.")
@click.option("--deep", is_flag=True, help="Read every tensor, and name the bad one.")
@click.option("--finite", is_flag=True, help="Also look for NaN and infinity in the weights.")
def verify(run: Run, step: str | None, deep: bool, finite: bool) -> Report:
    """Check each shard's size and CRC32C against its index, and check the state file.

    In a bucket this takes only metadata, the indexes and any string tensors.
    """
    result = run.verify(step, deep=deep, finite=finite, progress=progress.display())
    found = result.checkpoints
    lines = [f"{one.label}: {problem}" for one in found for problem in one.problems]
    lines += [f"{one.label}: not checked, since {one.unknown}." for one in found if one.unknown]
    lines += [f"{c.label}: not finite: {some_of(c.nonfinite)}." for c in found if c.nonfinite]
    lines += result.problems
    if found:
        whole, size = sum(one.whole for one in found), format_size(sum(one.size for one in found))
        lines.append(f"Whole: {whole:,} of {count(len(found), 'checkpoint')} ({size} checked).")
    if finite and result.ok:
        lines.append("No weight holds NaN, or an infinity that the oldest checkpoint lacks.")
    if result.ok and result.latest:
        lines.append(f"The state file names {result.latest}.")
    if result.remedy:
        lines.append(f"For a plan to mend it: {result.remedy}{options.billing()}")
    steps = [fields(one, "step prefix=name whole problems unknown nonfinite") for one in found]
    data = {"deep": deep, "steps": steps, "problems": result.problems}
    return Report(result.ok, lines, data)


@click.command(short_help="Rebuild the state file, or roll back to a step.")
@options.run(deadline="2m")
@options.step("Make this checkpoint the latest. It must be whole.")
@click.option("--last-finite", is_flag=True, help="Go back to the newest without NaN or infinity.")
@options.yes
@options.stop_job
@options.staging_dir
def repair(run: Run, step: str | None, last_finite: bool, yes: bool, stop_job: bool) -> Report:
    """Mend a state file that TensorFlow cannot load from, or make it name checkpoint N.

    Checkpoints that are damaged or rolled back move under .tfckpt/aside/. Nothing is deleted.
    Beside a live job it refuses, unless given --stop-job.
    """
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
        "damaged": [
            {**fields(d, "step prefix=name"), "problem": d.problems[0]} for d in plan.damaged
        ],
        **fields(plan, "applied latest=latest_step latest_name problems rolled_back disowned"),
    }
    return Report(not is_pending, lines, data)
