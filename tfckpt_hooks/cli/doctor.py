"""`tfckpt doctor`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.checks import FAILED, OK, WARNING, Check, check_packages, check_staging
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import take_inventory
from tfckpt_hooks.cli.output import Report, count
from tfckpt_hooks.cli.probe import check_writing
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.storage.store import StoreError


@click.command(short_help="Check that a job on this machine could save to DIR.")
@options.directory
@options.staging_dir(must_exist=False)
@options.common(deadline="20s")
def doctor(
    location: Location, staging_dir: Path, deadline: float, user_project: str | None
) -> Report:
    """Check installed versions, credentials, permissions, upload speed and staging room.

    It writes up to 33 MiB under .tfckpt/tmp/ and deletes that again. A running job goes on.
    """
    require_restorable(location)
    storage_checks, step_size = _check_storage(location, deadline, user_project)
    checks = [*check_packages(), *storage_checks, check_staging(staging_dir, location, step_size)]
    width = max(len(check.name) for check in checks)
    lines = [f"{check.status:<7}  {check.name:<{width}}  {check.detail}" for check in checks]
    data = {"dir": str(location), "checks": [check._asdict() for check in checks]}
    return Report(all(check.status != FAILED for check in checks), lines, data)


def _check_storage(
    location: Location, deadline: float, user_project: str | None
) -> tuple[list[Check], int]:
    """Also returns the size of the newest checkpoint, or 0."""
    try:
        connection = Connection(location, deadline, user_project)
    except StoreError as error:
        return [Check("credentials", FAILED, str(error))], 0
    with connection:
        try:
            inventory = take_inventory(connection)
        except CheckpointError as error:
            refused = isinstance(error, StoreError) and error.status == 401
            return [Check("credentials" if refused else "list", FAILED, str(error))], 0
        checks = [Check("credentials", OK, _credentials_in_use())] if location.bucket else []
        steps = [step for step in inventory.checkpoints if step.has_all_files]
        step_size = steps[-1].size if steps else 0
        if steps:
            checks.append(Check("list", OK, f"{count(len(steps), 'step')} in {location}"))
        else:
            detail = f"{location} holds no checkpoints. For a new run that is as it should be."
            checks.append(Check("list", WARNING, detail))
        return [*checks, *check_writing(connection, step_size)], step_size


def _credentials_in_use() -> str:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return "none needed: STORAGE_EMULATOR_HOST points at an emulator"
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return "those of GOOGLE_APPLICATION_CREDENTIALS are accepted"
    return "the application default credentials are accepted"
