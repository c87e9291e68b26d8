"""`tfckpt gc`."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Iterator, NamedTuple

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory, take_inventory
from tfckpt_hooks.cli.local_stage import find_stage
from tfckpt_hooks.cli.output import Report, count, table
from tfckpt_hooks.cli.progress import Tally, progress
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ObjectInfo, PreconditionFailed

# What a Saver puts in its temporary folder. The empty name is a bucket's marker for the folder.
_STOCK_TEMP_FILE = re.compile(r"(part(-[0-9]+(-of-[0-9]+)?)?\.(data-|index)[^/]*)?")
_WORKERS_FILE = re.compile(rf"{re.escape(names.PARTS)}([0-9]{{1,19}})-\w+/(begun|shard.*)")
_LIVE_SECONDS = 86400


class Leftover(NamedTuple):
    """Objects that one save left, and that go or stay together."""

    name: str
    objects: list[ObjectInfo]
    updated: float

    @property
    def size(self) -> int:
        return sum(info.size for info in self.objects)


@click.command(short_help="Delete abandoned parts and _temp folders.")
@options.directory
@options.duration("--older-than", "24h", "Keep what was touched within this time.", zero=True)
@options.yes
@options.staging_dir(must_exist=True)
@options.common(deadline="2m")
def gc(
    location: Location,
    older_than: float,
    yes: bool,
    staging_dir: Path,
    deadline: float,
    user_project: str | None,
) -> Report:
    """Delete what dead saves left in DIR: uploaded parts, and TensorFlow's _temp folders.

    It keeps checkpoints, set-aside files, pins, and parts that a stage on this machine needs.
    """
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection).require_run()
        leftovers = [*_our_leftovers(connection), *_stock_leftovers(connection, inventory)]
        # After the listing, so that a save begun meanwhile is in it.
        stage = find_stage(staging_dir, location)
        needed = {f"{names.PARTS}{path.name}/" for path in stage.step_folders()} if stage else set()
        now = connection.clock.time()
        garbage, kept = [], {}
        for leftover in leftovers:
            if leftover.name in needed:
                kept[leftover.name] = "the stage on this machine needs it"
            elif now - leftover.updated < older_than:
                kept[leftover.name] = f"it was touched {_age(leftover, now)} ago"
            elif now - leftover.updated < _LIVE_SECONDS and _may_be_only_copy(leftover, inventory):
                kept[leftover.name] = (
                    "for a day it may be the only copy of a step that a job is saving"
                )
            else:
                garbage.append(leftover)
        size = _delete(connection, garbage) if yes else sum(item.size for item in garbage)

    rows = [[format_size(item.size), _age(item, now), item.name] for item in garbage]
    lines = table([["size", "age", "name"], *rows]) if garbage else []
    lines += [f"Keeping {name}: {reason}." for name, reason in kept.items()]
    amount = f"{format_size(size)} in {count(len(garbage), 'leftover')}"
    if not garbage:
        lines.append("Nothing to delete.")
    elif yes:
        lines.append(f"Freed {amount}.")
    else:
        lines.append(f"Nothing was changed. Add --yes to free {amount}.")
    data = {
        "dir": str(location),
        "applied": yes and bool(garbage),
        "size": size,
        "garbage": [{"name": g.name, "size": g.size, "updated": g.updated} for g in garbage],
        "kept": [{"name": name, "reason": reason} for name, reason in kept.items()],
    }
    return Report(True, lines, data)


def _may_be_only_copy(leftover: Leftover, inventory: Inventory) -> bool:
    """What workers write on route "direct" is in no stage, and a live job cannot be seen."""
    found = filter(None, (_WORKERS_FILE.fullmatch(info.name) for info in leftover.objects))
    committed = {step.step for step in inventory.steps if step.has_all_files}
    return any(int(match[1]) not in committed for match in found)


def _our_leftovers(connection: Connection) -> Iterator[Leftover]:
    groups = collections.defaultdict(list)
    for root in (names.PARTS, names.TEMP):
        for info in connection.store.list(root):
            first, slash, _ = info.name[len(root) :].partition("/")
            groups[root + first + slash].append(info)
    for name, objects in groups.items():
        yield Leftover(name, objects, max(info.updated for info in objects))


def _stock_leftovers(connection: Connection, inventory: Inventory) -> list[Leftover]:
    location = connection.location

    def examine(folder: str) -> Leftover | None:
        path = None if location.bucket else Path(location.path, folder)
        if path and path.is_symlink():
            return None
        objects = list(connection.store.list(folder))
        if not all(_STOCK_TEMP_FILE.fullmatch(info.name[len(folder) :]) for info in objects):
            logger.warning("Keeping %s: it holds files that a Saver does not put there.", folder)
            return None
        if objects:
            return Leftover(folder, objects, max(info.updated for info in objects))
        return Leftover(folder, [], path.stat().st_mtime) if path and path.is_dir() else None

    folders = inventory.stock_temp_folders
    found = connection.workers.run_all(functools.partial(examine, folder) for folder in folders)
    return [leftover for leftover in found if leftover]


def _delete(connection: Connection, garbage: list[Leftover]) -> int:
    """Returns the bytes freed."""
    objects = [info for leftover in garbage for info in leftover.objects]
    done, freed = Tally(), Tally()

    def delete(info: ObjectInfo) -> None:
        try:
            connection.store.delete(info.name, info.generation)
            freed.add(info.size)
        except PreconditionFailed:
            logger.warning("Keeping %s: it has just been written again.", info.name)
        done.add()

    with progress("Deleting", len(objects), "object", done.value):
        connection.workers.run_all(functools.partial(delete, info) for info in objects)
    for leftover in garbage:
        if not leftover.objects:  # An empty local folder, which a store cannot see.
            with contextlib.suppress(OSError):
                os.rmdir(connection.store.url(leftover.name))
    connection.store.remove_empty_folders(names.PARTS)
    return freed.value()


def _age(leftover: Leftover, now: float) -> str:
    return format_seconds(max(0, round(now - leftover.updated)))
