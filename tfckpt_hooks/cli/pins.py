"""`tfckpt pin` and `tfckpt unpin`. Neither takes ownership, so a running job goes on."""

from __future__ import annotations

import contextlib

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import take_inventory
from tfckpt_hooks.cli.output import Report
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.log import logger
from tfckpt_hooks.publish.ownership import despite_races
from tfckpt_hooks.publish.survey import list_files
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ABSENT, Body, PreconditionFailed, Store


@click.command(short_help="Keep a step from being deleted.")
@options.directory
@click.argument("step", type=options.STEP)
@options.common(deadline="20s")
def pin(location: Location, step: int, deadline: float, user_project: str | None) -> Report:
    """Keep STEP from retention, also that of a job which is running now."""
    with Connection(location, deadline, user_project) as connection:
        store, name = connection.store, f"{names.PINS}{step}"
        inventory = take_inventory(connection).require_run()
        found = inventory.require_step(step)
        if not found.has_all_files:
            raise CheckpointError(f"Step {step} lacks files. Pin one that `tfckpt ls` calls whole.")
        changed = store.stat(name) is None
        if changed:
            with contextlib.suppress(PreconditionFailed):
                store.write(name, Body.of_bytes(b""), ABSENT)
        if not found._replace(files=list_files(store, found.prefix)).has_all_files:
            _remove(store, name)
            raise CheckpointError(f"Step {step} was deleted before the pin took hold. Pin another.")
        if changed and found.prefix in inventory.retiring:
            logger.warning(
                "Step %d was retiring, and a delete that has begun is not stopped. Check with "
                "`tfckpt ls` in a minute.",
                step,
            )
        if store.stat(names.OWNER) is None:
            logger.warning("Only jobs that use tfckpt-hooks heed pins, and none has run here yet.")
    line = f"Step {step} is pinned." if changed else f"Step {step} was pinned already."
    data = {"dir": str(location), "step": step, "pinned": True, "changed": changed}
    return Report(True, [line], data)


@click.command(short_help="Let retention delete a step again.")
@options.directory
@click.argument("step", type=options.STEP)
@options.common(deadline="20s")
def unpin(location: Location, step: int, deadline: float, user_project: str | None) -> Report:
    """Remove the pin of STEP, so that a job's retention may delete it."""
    with Connection(location, deadline, user_project) as connection:
        changed = despite_races(lambda: _remove(connection.store, f"{names.PINS}{step}"))
        if not changed:
            take_inventory(connection).require_run()
    line = f"Step {step} is no longer pinned." if changed else f"Step {step} was not pinned."
    data = {"dir": str(location), "step": step, "pinned": False, "changed": changed}
    return Report(True, [line], data)


def _remove(store: Store, name: str) -> bool:
    info = store.stat(name)
    if info:
        store.delete(name, info.generation)
    return info is not None
