"""`tfckpt pin` and `tfckpt unpin`. Neither takes ownership, so a running job goes on."""

from __future__ import annotations

import contextlib
import functools
import re

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import number_of, take_inventory
from tfckpt_hooks.cli.output import Report
from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.run.checkpoint import find_checkpoint
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ABSENT, Body, PreconditionFailed, Store


@click.command(short_help="Keep a step from being deleted.")
@options.directory
@click.argument("step")
@options.common(deadline="20s")
def pin(location: Location, step: str, deadline: float, user_project: str | None) -> Report:
    """Keep STEP, a number or a name, from retention, also that of a job which is running now."""
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection).require_run()
        found = inventory.require(step)
        store, name = connection.store, names.PINS + inventory.handle(found)
        label = _label(inventory.handle(found))
        if not found.has_all_files:
            raise CheckpointError(f"{label} lacks files. Pin one that `tfckpt ls` calls whole.")
        changed = store.stat(name) is None
        if changed:
            with contextlib.suppress(PreconditionFailed):
                store.write(name, Body.of_bytes(b""), ABSENT)
        still = find_checkpoint(store, found.prefix)
        if not (still and still.has_all_files):
            _remove(store, name)
            raise CheckpointError(f"{label} was deleted before the pin took hold. Pin another.")
        if changed and found.prefix in inventory.retiring:
            logger.warning(
                "%s was retiring, and a delete that has begun is not stopped. Check with "
                "`tfckpt ls` in a minute.",
                label,
            )
        if store.stat(names.OWNER) is None:
            logger.warning("Only jobs that use tfckpt-hooks heed pins, and none has run here yet.")
    line = f"{label} is pinned." if changed else f"{label} was pinned already."
    data = {"dir": str(location), "step": number_of(found), "pinned": True, "changed": changed}
    return Report(True, [line], data)


@click.command(short_help="Let retention delete a step again.")
@options.directory
@click.argument("step")
@options.common(deadline="20s")
def unpin(location: Location, step: str, deadline: float, user_project: str | None) -> Report:
    """Remove the pin of STEP, so that a job's retention may delete it."""
    with Connection(location, deadline, user_project) as connection:
        inventory, store = take_inventory(connection).require_run(), connection.store
        pins = {info.name[len(names.PINS) :] for info in store.list(names.PINS)}
        number = int(step) if re.fullmatch("[0-9]{1,19}", step) else None
        wanted = {step, str(number)}  # The checkpoint itself may be gone.
        try:
            found = inventory.require(step)
            number, wanted = number_of(found), {found.prefix, str(found.step)}
        except SettingError:
            if number is None and step not in pins:
                raise
        for pin in wanted & pins:
            despite_races(functools.partial(_remove, store, names.PINS + pin))
    changed = bool(wanted & pins)
    line = f"{_label(step)} is no longer pinned." if changed else f"{_label(step)} was not pinned."
    data = {"dir": str(location), "step": number, "pinned": False, "changed": changed}
    return Report(True, [line], data)


def _label(handle: str) -> str:
    return f"Step {handle}" if handle.isdigit() else handle


def _remove(store: Store, name: str) -> None:
    info = store.stat(name)
    if info:
        store.delete(name, info.generation)
