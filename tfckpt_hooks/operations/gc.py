"""Finds and deletes what dead processes left: parts, holds, and TensorFlow's _temp folders."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Callable

from tfckpt_hooks.errors import PreconditionFailed
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import GcPlan, Leftover, OnProgress
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.run.checkpoint import parse_mark
from tfckpt_hooks.run.holds import LAPSE_SECONDS
from tfckpt_hooks.run.inventory import RunView
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, generation_of

# What a Saver puts in its temporary folder. The empty name is a bucket's marker for the folder.
_STOCK_TEMP_FILE = re.compile(r"(part(-[0-9]+(-of-[0-9]+)?)?\.(data-|index)[^/]*)?")
_WORKERS_FILE = re.compile(rf"{re.escape(names.PARTS)}([0-9]{{1,19}})-\w+/(begun|shard.*)")
_LIVE_SECONDS = 86400


def plan_gc(
    connection: Connection,
    view: RunView,
    find_stage: Callable[[], Stage | None],
    older_than: float,
) -> GcPlan:
    store = connection.store
    groups = {**_our_leftovers(connection, view), **_stock_leftovers(connection, view)}
    stage = find_stage()  # After the listing, so that a save begun meanwhile is in it.
    needed = {f"{names.PARTS}{path.name}/" for path in stage.step_folders()} if stage else set()
    committed = {one.step for one in view.steps if one.has_all_files}
    now = store.now()

    def judge(name: str, objects: list[ObjectInfo]) -> Leftover:
        times = [info.updated for info in objects] or [os.stat(store.url(name)).st_mtime]
        age, reason = max(0.0, now - max(times)), None
        # What workers write on route "direct" is in no stage, and a live job cannot be seen.
        from_workers = filter(None, (_WORKERS_FILE.fullmatch(info.name) for info in objects))
        uncommitted = {int(match[1]) for match in from_workers} - committed
        if name in needed:
            reason = "the stage on this machine needs it"
        elif age < older_than or (name.startswith(names.HOLDS) and age < LAPSE_SECONDS):
            reason = f"it was touched {format_seconds(round(age))} ago"
        elif age < _LIVE_SECONDS and uncommitted:
            reason = "for a day it may be the only copy of what a job is saving"
        elif older_than and max(uncommitted, default=-1) > max(committed, default=-1):
            reason = "another machine's stage may need it. Push that, or give --older-than 0"
        return Leftover(name, sum(info.size for info in objects), max(times), reason, age)

    def apply(progress: OnProgress) -> GcPlan:
        freed = _delete(connection, {one.name: groups[one.name] for one in garbage}, progress)
        return dataclasses.replace(plan, size=freed, applied=bool(garbage))

    leftovers = [judge(*group) for group in groups.items()]
    garbage = tuple(one for one in leftovers if not one.kept_because)
    kept = tuple(one for one in leftovers if one.kept_because)
    plan = GcPlan(garbage, kept, sum(one.size for one in garbage), False, apply)
    return plan


def _our_leftovers(connection: Connection, view: RunView) -> dict[str, list[ObjectInfo]]:
    """Groups our objects by save, less any mark by which a restart would finish a commit."""
    store, groups = connection.store, collections.defaultdict(list)
    for root in (names.PARTS, names.TEMP, names.HOLDS):
        for info in store.list(root):
            first, slash, _ = info.name[len(root) :].partition("/")
            mark = parse_mark(info.name)
            if not (mark and mark.state_generation == generation_of(view.stored.info)):
                groups[root + first + slash].append(info)
    return groups


def _stock_leftovers(connection: Connection, view: RunView) -> dict[str, list[ObjectInfo]]:
    location, store, folders = connection.location, connection.store, view.stock_temp_folders

    def examine(folder: str) -> list[ObjectInfo] | None:
        path = None if location.bucket else Path(location.path, folder)
        if path and path.is_symlink():
            return None
        objects = list(store.list(folder))
        if not all(_STOCK_TEMP_FILE.fullmatch(info.name[len(folder) :]) for info in objects):
            logger.warning("Keeping %s: it holds files that a Saver does not put there.", folder)
            return None
        return objects if objects or (path and path.is_dir()) else None

    found = connection.pool.run_all(functools.partial(examine, folder) for folder in folders)
    return {folder: objects for folder, objects in zip(folders, found) if objects is not None}


def _delete(
    connection: Connection, garbage: dict[str, list[ObjectInfo]], on_progress: OnProgress
) -> int:
    """Deletes the garbage, and returns the bytes freed."""
    store, objects = connection.store, [info for group in garbage.values() for info in group]

    def delete(info: ObjectInfo) -> int:
        progress.advance()
        try:
            store.delete(info.name, info.generation)
        except PreconditionFailed:
            logger.warning("Keeping %s: it has just been written again.", info.name)
            return 0
        return info.size

    with reporting(connection.clock, on_progress, "Deleting", len(objects), "object") as progress:
        freed = sum(connection.pool.run_all(functools.partial(delete, info) for info in objects))
    for name, group in garbage.items():
        if not group:  # An empty local folder, which a store cannot see.
            with contextlib.suppress(OSError):
                os.rmdir(store.url(name))
    store.remove_empty_folders(names.PARTS)
    return freed
