"""Checks a local checkpoint folder, and presents its steps as if they were staged."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple

from tfckpt_hooks.cli.connection import CONCURRENCY, Connection
from tfckpt_hooks.cli.inventory import Inventory, take_inventory
from tfckpt_hooks.cli.progress import BYTES, Tally, progress
from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import (
    MANIFEST,
    SaveAttempt,
    StagedCheckpoint,
    StagedFile,
    read_manifest,
)
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.pacing import part_size
from tfckpt_hooks.run.checkpoint import Checkpoint, read_index
from tfckpt_hooks.run.integrity import examine
from tfckpt_hooks.stage.checks import find_contradiction, find_local_damage
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ObjectInfo

OPERATIVE_CONFIG = "operative_config.gin"


class Source(NamedTuple):
    steps: list[StagedCheckpoint]  # All whole.
    latest: str | None  # The prefix that a copy is to load.
    is_chosen: bool  # With --step.
    operative_config: bytes | None


@contextlib.contextmanager
def read_source(source: Location, choice: str | None, deadline: float) -> Iterator[Source]:
    """Only reads `source`. The uploader wants a folder for each step, so it is given links."""
    folder = Path(source.path)
    if (folder / MANIFEST).is_file() and (folder / names.INDEX).is_file():
        yield _read_loose_step(folder, choice)
        return
    with Connection(source, deadline, None) as connection:
        inventory = take_inventory(connection).require_run()
        if choice is None:
            steps = [c for c in inventory.checkpoints if c.prefix not in inventory.retiring]
        else:
            steps = [inventory.require(choice)]
        if not steps:
            raise SettingError(f"{source} holds no checkpoints. Give the folder that does.")
        latest = _latest_of(connection, inventory) if choice is None else steps[0].prefix
        steps = _verified(connection, steps)
    config = folder / OPERATIVE_CONFIG
    with tempfile.TemporaryDirectory(prefix="tfckpt-push-") as links:
        staged = [_link(step, folder, Path(links, str(n))) for n, step in enumerate(steps)]
        yield Source(
            staged, latest, choice is not None, config.read_bytes() if config.is_file() else None
        )


def _latest_of(connection: Connection, inventory: Inventory) -> str | None:
    """What TensorFlow loads from it; or if that is nothing, its newest numbered step."""
    state = inventory.stored.state
    if (
        state
        and any(c.prefix == inventory.latest_prefix for c in inventory.checkpoints)
        and not connection.examiner.other_folder(state.latest)
    ):
        return inventory.latest_prefix
    named = connection.examiner.locate(state.latest, inventory.checkpoints) if state else None
    if named and not named.is_here and named.verdict.may_load:
        raise CheckpointError(
            f"The state file of {connection.location} names {named.path}, in another folder, so a "
            "copy would load other weights. Push that folder, or choose a checkpoint with --step."
        )
    if named and named.is_here and named.checkpoint:
        return named.checkpoint.prefix
    steps = [step for step in inventory.steps if step.prefix not in inventory.retiring]
    return steps[-1].prefix if steps else None


def _verified(connection: Connection, steps: list[Checkpoint]) -> list[Checkpoint]:
    """With each file's CRC filled in, and without shards that the index does not know."""
    store, read = connection.store, Tally()

    def with_crc(info: ObjectInfo) -> ObjectInfo:
        info = info._replace(crc=store.crc_of(info))
        read.add(info.size)
        return info

    def verify(step: Checkpoint) -> Checkpoint:
        listed = step
        for _ in range(2):  # One bad read proves nothing.
            tasks = (functools.partial(with_crc, info) for info in listed.files.values())
            step = listed._replace(files=dict(zip(listed.files, connection.workers.run_all(tasks))))
            verdict = examine(store, step)
            if verdict.whole:
                break
        else:
            state = "is not whole" if verdict.problems else "cannot be checked"
            raise CheckpointError(
                f"{step.prefix} in {connection.location} {state}: {verdict.objection}. Nothing was "
                "pushed. Choose a whole checkpoint with --step."
            )
        shards = read_index(store, step.files[names.INDEX]).shard_count
        own = {names.INDEX, names.META, *(names.data_suffix(n, shards) for n in range(shards))}
        return step._replace(files={s: info for s, info in step.files.items() if s in own})

    with progress("Checking the source", sum(step.size for step in steps), BYTES, read.value):
        return [verify(step) for step in steps]


def _link(step: Checkpoint, source: Path, links: Path) -> StagedCheckpoint:
    links.mkdir()
    files = []
    for suffix, info in sorted(step.files.items()):
        assert info.crc is not None
        (links / suffix).symlink_to(source / info.name)
        files.append(StagedFile(suffix, info.size, info.crc))
    # The same bytes get the same part names, so a second push finds what the first sent.
    content = repr([(file.suffix, file.size, file.crc) for file in files])
    save_id = hashlib.sha256(content.encode()).hexdigest()[:16]
    size = part_size(step.size, CONCURRENCY)
    save = SaveAttempt(step.prefix, step.step, save_id, step.updated, size, links)
    return StagedCheckpoint("", save, tuple(files))


def _read_loose_step(folder: Path, choice: str | None) -> Source:
    """A step's folder that was set aside, or copied out of its stage."""
    try:
        staged = read_manifest(folder)
    except FormatError as error:
        raise CheckpointError(f"{folder} cannot be pushed: {error}.") from error
    if choice not in (None, str(staged.save.step), staged.save.prefix):
        raise SettingError(f"{folder} holds step {staged.save.step}. Leave --step out.")
    remote = any(file.remote for file in staged.files)
    problem = "its shards are not on this machine" if remote else find_local_damage(staged)
    problem = problem or find_contradiction(staged)
    if problem:
        raise CheckpointError(f"{folder} cannot be pushed: {problem}.")
    return Source([staged], staged.save.prefix, True, None)
