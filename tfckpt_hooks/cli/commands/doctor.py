"""`tfckpt doctor`."""

from __future__ import annotations

import dataclasses

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.output import Report


@click.command(short_help="Check that a job on this machine could save to DIR.")
@options.run(deadline="20s")
@options.staging_dir
def doctor(run: Run) -> Report:
    """Check installed versions, credentials, permissions, upload speed and staging room.

    It writes up to 33 MiB under .tfckpt/tmp/ and deletes that again. A running job goes on.
    """
    checks = run.doctor()
    width = max(len(check.name) for check in checks)
    lines = [f"{check.status:<7}  {check.name:<{width}}  {check.detail}" for check in checks]
    data = {"checks": [dataclasses.asdict(check) for check in checks]}
    return Report(all(check.status != "failed" for check in checks), lines, data)
