"""`tfckpt verify`."""

from __future__ import annotations

import shlex

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import size_of, take_inventory
from tfckpt_hooks.cli.output import Report, count
from tfckpt_hooks.cli.state_check import find_seed, find_state_problem
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.storage.location import Location


@click.command(short_help="Check the steps against their indexes, and the state file.")
@options.directory
@options.step("Check only this step, and not the state file.")
@click.option("--deep", is_flag=True, help="Read every tensor, and name the bad one.")
@options.common(deadline="20s")
def verify(
    location: Location, step: int | None, deep: bool, deadline: float, user_project: str | None
) -> Report:
    """Check each shard's size and CRC32C against its step's index, and check the state file.

    In a bucket this takes only metadata, the indexes and any string tensors.
    """
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection).require_run()
        if step is None:
            retiring = inventory.retiring
            steps = [s for s in inventory.steps if s.has_all_files or s.prefix not in retiring]
        else:
            steps = [inventory.require_step(step)]
        findings = check_steps(connection, steps, deep)
        seed = find_seed(connection, inventory)

    whole = {finding.step.prefix for finding in findings if not finding.problems}
    problems = []
    if step is None and not seed:
        state_problem = find_state_problem(inventory, whole)
        problems += [state_problem] if state_problem else []
    if not findings:
        problems.append(f"{location} has no step of its own to check.")

    lines = [f"step {f.step.step}: {problem}" for f in findings for problem in f.problems]
    lines += problems
    ok = not lines
    if findings:
        size = format_size(sum(size_of(finding.step) for finding in findings))
        lines.append(f"Whole: {len(whole):,} of {count(len(findings), 'step')} ({size} checked).")
    if ok and step is None:
        lines.append(f"The state file names the newest, {inventory.latest_prefix}.")
    elif not ok and findings:
        lines.append(f"For a plan to mend it: tfckpt repair {shlex.quote(str(location))}")
    data = {
        "dir": str(location),
        "deep": deep,
        "steps": [
            {"step": found.step, "prefix": found.prefix, "whole": not damage, "problems": damage}
            for found, damage in findings
        ],
        "problems": problems,
    }
    return Report(ok, lines, data)
