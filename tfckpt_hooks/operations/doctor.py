"""Whether a job on this machine could save to a run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, StoreError
from tfckpt_hooks.operations.machine import FAILED, OK, WARNING, check_packages, check_staging
from tfckpt_hooks.operations.probe import check_writing
from tfckpt_hooks.operations.results import Check
from tfckpt_hooks.policy.units import count
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import Location, require_restorable


def doctor(
    location: Location, connect: Callable[[], Connection], staging_dir: Path
) -> tuple[Check, ...]:
    require_restorable(location)
    storage_checks, size = _check_storage(location, connect)
    return (*check_packages(), *storage_checks, check_staging(staging_dir, location, size))


def _check_storage(
    location: Location, connect: Callable[[], Connection]
) -> tuple[list[Check], int]:
    """Also returns the size of the newest checkpoint, or 0."""
    connection = None
    try:
        connection = connect()
        inventory = take_inventory(RunReader(connection.store), location)
    except CheckpointError as error:
        refused = isinstance(error, StoreError) and (connection is None or error.status == 401)
        return [Check("credentials" if refused else "list", FAILED, str(error))], 0
    checks = [Check("credentials", OK, _credentials_in_use())] if location.bucket else []
    found = [checkpoint for checkpoint in inventory.checkpoints if checkpoint.has_all_files]
    size = found[-1].size if found else 0
    if found:
        checks.append(Check("list", OK, f"{count(len(found), 'checkpoint')} in {location}"))
    else:
        detail = f"{location} holds no checkpoints. For a new run that is as it should be."
        checks.append(Check("list", WARNING, detail))
    return [*checks, *check_writing(connection, size)], size


def _credentials_in_use() -> str:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return "none needed: STORAGE_EMULATOR_HOST points at an emulator"
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return "those of GOOGLE_APPLICATION_CREDENTIALS are accepted"
    return "the application default credentials are accepted"
