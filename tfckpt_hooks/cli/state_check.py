"""Whether TensorFlow, reading a run's state file, would start from the right step."""

from __future__ import annotations

import os
from typing import Collection

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.publish import mend
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import StoreError


def find_state_problem(inventory: Inventory, whole: Collection[str]) -> str | None:
    """`whole` holds the prefixes of the whole steps."""
    stored, state = inventory.stored, inventory.stored.state
    if state is None:
        harmless = stored.info is None and not inventory.steps
        return None if harmless else f"The state file cannot be used: {stored.problem}."
    if stored.has_byte_order_mark:
        return "The state file begins with a byte-order mark, which TensorFlow cannot read."
    if state.discarding:
        return "The state file records a rollback that was not finished."
    if inventory.latest_prefix not in whole:
        present = any(step.prefix == inventory.latest_prefix for step in inventory.steps)
        return (
            f"The state file names {state.latest}, which is not {'whole' if present else 'here'}."
        )
    if points_elsewhere(state.latest, inventory.location):
        return f"The state file names {state.latest}, in another folder. Was the run copied?"
    newest = next(step for step in reversed(inventory.steps) if step.prefix in whole)
    if newest.prefix != inventory.latest_prefix:
        return f"The state file names {state.latest}, but step {newest.step} is newer and whole."
    return None


def find_seed(connection: Connection, inventory: Inventory) -> str | None:
    """The checkpoint that a run with no step of its own starts from, as in fine-tuning."""
    if inventory.steps:
        return None
    no_steps = mend.Diagnosis(inventory.stored, [], None, [], [])
    try:
        return mend.starting_point_without_steps(connection.new_run(), no_steps)
    except StoreError:
        raise
    except CheckpointError:
        return None


def points_elsewhere(path: str, location: Location) -> bool:
    folder = path.rpartition("/")[0].rstrip("/")
    if folder in ("", "."):
        return False
    if location.bucket or "://" in folder:
        return folder != str(location)
    return os.path.realpath(os.path.join(location.path, folder)) != os.path.realpath(location.path)
