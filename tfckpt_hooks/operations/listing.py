"""What a run holds, and what is still staged for it on this machine."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import INDEX, prefix_of
from tfckpt_hooks.operations.keeping import explain_keeping
from tfckpt_hooks.operations.results import CheckpointInfo, Listing, StagedInfo, StageInfo
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.publish import recovery
from tfckpt_hooks.run import holds
from tfckpt_hooks.run.checkpoint import Checkpoint, family
from tfckpt_hooks.run.diagnosis import diagnose
from tfckpt_hooks.run.inventory import Inventory, StateCheck, check_state, take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import read_scores
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location

_MOST_PAGES = 20  # Of the folders below the run's, which may hold a whole data set.


def list_checkpoints(connection: Connection, reader: RunReader) -> tuple[CheckpointInfo, ...]:
    inventory = take_inventory(reader, connection.location)
    return describe(connection, reader, inventory, check_state(reader, inventory))


def list_run(connection: Connection, reader: RunReader, stage: Stage | None) -> Listing:
    inventory = take_inventory(reader, connection.location)
    if stage is None:
        inventory.require_run()
    check = check_state(reader, inventory)
    checkpoints = describe(connection, reader, inventory, check)
    problems = [check.problem] if check.problem else []
    partial = [
        inventory.handle(stored)
        for stored, info in zip(inventory.checkpoints, checkpoints)
        if not (info.whole or info.retiring)
    ]
    if partial:
        problems.append(f"Checkpoints that are not whole: {some_of(partial)}.")
    every = itertools.chain.from_iterable(reader.pages(name, True) for name in inventory.folders)
    pages = list(itertools.islice(every, _MOST_PAGES + 1))
    whole = {info.name for info in checkpoints if info.whole}
    return Listing(
        basename=inventory.basename,
        checkpoints=checkpoints,
        folder_size=inventory.size + sum(info.size for page in pages for info in page.objects),
        folder_size_is_exact=len(pages) <= _MOST_PAGES,
        starts_from=check.elsewhere,
        unchecked=None if check.problem else check.unknown,
        stage=describe_stage(stage, find_refusals(stage, reader, inventory)) if stage else None,
        problems=tuple(problems),
        remedy=check.remedy(inventory, whole) if problems else None,
    )


def describe(
    connection: Connection,
    reader: RunReader,
    inventory: Inventory,
    check: StateCheck,
    pruning: SaverRetention | None = None,
) -> tuple[CheckpointInfo, ...]:
    """They are kept by the rules of the run's last job, or else by those for `pruning`."""
    state, retiring, pins = inventory.state, inventory.retiring, reader.pins()
    saved = dict(zip(map(prefix_of, state.paths), state.timestamps)) if state else {}
    latest = None if check.elsewhere else inventory.latest_prefix
    found, is_ours = inventory.checkpoints, names.OURS in inventory.folders
    pinned = {one.prefix for one in found if inventory.is_pinned(one, pins)}
    in_use = holds.in_use(reader) if is_ours else ()
    beat = reader.heartbeat() if is_ours and not pruning else None
    retention = pruning or (beat.retention if beat else None)
    metric = retention.metric if retention else None
    scores = read_scores(reader, connection.pool, found, metric) if is_ours else {}
    reasons = explain_keeping(inventory, retention, scores, pinned, in_use, not pruning)
    now = reader.now()

    def is_whole(one: Checkpoint) -> bool:
        if one.is_v1:
            return reader.is_tensorflows(one)
        return one.has_all_files and (one.prefix != latest or check.may_load)

    return tuple(
        CheckpointInfo(
            step=one.number,
            name=one.prefix,
            label=inventory.label(one),
            path=reader.url(one.prefix),
            format="V1" if one.is_v1 else "V2",
            size=one.size,
            saved=saved.get(one.prefix, one.updated),
            updated=one.updated,
            shards=one.shard_count,
            whole=is_whole(one),
            latest=one.prefix == latest,
            pinned=one.prefix in pinned,
            retiring=one.prefix in retiring,
            scores=dict(scores.get(one.prefix, {})),
            kept_for=tuple(r for r in reasons[one.prefix] if r != "latest" or one.prefix == latest),
            age=max(0.0, now - one.updated),
        )
        for one in inventory.checkpoints
    )


def find_stage(staging_dir: Path, location: Location) -> Stage | None:
    if location.contains(staging_dir):  # No job stages there.
        return None
    folder = stage_folder(staging_dir, location)
    if staging_dir.name == folder.name and not folder.is_dir():
        folder = staging_dir  # The stage itself, which is what the job's messages name.
    return Stage(folder, Disk()) if folder.is_dir() else None


def describe_stage(stage: Stage, refusals: dict[Path, str]) -> StageInfo:
    with stage.explaining_errors():
        sizes = {staged.save.folder: staged.size for staged in stage.sealed_steps()}
        for path in stage.step_folders():
            with contextlib.suppress(FileNotFoundError):  # Its job may be removing it.
                if path not in sizes and (path / INDEX).is_file():  # Its manifest can be rebuilt.
                    sizes[path] = sum(file.stat().st_size for file in path.iterdir())
        found = (
            StagedInfo(step_in(path), str(path), sizes.get(path), refusals.get(path))
            for path in stage.step_folders()
        )
        return StageInfo(str(stage.folder), stage.is_in_use(), tuple(found))


def find_refusals(stage: Stage, reader: RunReader, inventory: Inventory) -> dict[Path, str]:
    """The folders that neither a restart nor a push would commit, and why."""
    with stage.explaining_errors():
        if not stage.step_folders() or stage.is_in_use():
            return {}
        basename = stage.basename() or inventory.basename
        steps = family(inventory.checkpoints, basename)
        diagnosis = diagnose(reader, inventory.stored, steps, basename)
        run_id = "" if diagnosis.rolled_back else recovery.run_id_of(reader, stage)
        return recovery.plan(reader, stage, diagnosis, run_id, read=False).refused
