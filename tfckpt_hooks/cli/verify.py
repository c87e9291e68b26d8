"""`tfckpt verify`."""

from __future__ import annotations

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import number_of, take_inventory
from tfckpt_hooks.cli.output import Report, count
from tfckpt_hooks.cli.state_check import check_state, repair_command
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.storage.location import Location


@click.command(short_help="Check the steps against their indexes, and the state file.")
@options.directory
@options.step("Check only this checkpoint, and not the state file.")
@click.option("--deep", is_flag=True, help="Read every tensor, and name the bad one.")
@options.common(deadline="20s")
def verify(
    location: Location, step: str | None, deep: bool, deadline: float, user_project: str | None
) -> Report:
    """Check each shard's size and CRC32C against its step's index, and check the state file.

    In a bucket this takes only metadata, the indexes and any string tensors.
    """
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection).require_run()
        if step is None:
            retiring = inventory.retiring
            chosen = [
                c for c in inventory.checkpoints if c.has_all_files or c.prefix not in retiring
            ]
        else:
            chosen = [inventory.require(step)]
        findings = check_steps(connection, chosen, deep)
        check = check_state(connection.examiner, inventory)

    problems = [check.problem] if step is None and check.problem else []
    if not findings:
        problems.append(f"{location} has no step of its own to check.")
    lines = [f"{inventory.label(c)}: {why}" for c, verdict in findings for why in verdict.problems]
    is_mendable = bool(lines or problems) and bool(findings)
    lines += [
        f"{inventory.label(c)}: not checked, since {v.unknown}." for c, v in findings if v.unknown
    ]
    lines += problems
    ok = not lines
    whole = {checkpoint.prefix for checkpoint, verdict in findings if verdict.whole}
    if findings:
        size = format_size(sum(checkpoint.size for checkpoint, _ in findings))
        lines.append(f"Whole: {len(whole):,} of {count(len(findings), 'step')} ({size} checked).")
    if ok and step is None and check.named:
        lines.append(f"The state file names {check.elsewhere or inventory.latest_prefix}.")
    command = repair_command(inventory, check, whole) if is_mendable else None
    if command:
        lines.append(f"For a plan to mend it: {command}")
    data = {
        "dir": str(location),
        "deep": deep,
        "steps": [
            {
                "step": number_of(checkpoint),
                "prefix": checkpoint.prefix,
                "whole": verdict.whole,
                "problems": verdict.problems,
                "unknown": verdict.unknown,
            }
            for checkpoint, verdict in findings
        ],
        "problems": problems,
    }
    return Report(ok, lines, data)
