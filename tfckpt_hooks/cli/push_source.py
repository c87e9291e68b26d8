"""Checks a local checkpoint folder, and presents its steps as if they were staged."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple

from tfckpt_hooks.cli.connection import CONCURRENCY, Connection
from tfckpt_hooks.cli.inventory import size_of, take_inventory, updated_at
from tfckpt_hooks.cli.progress import BYTES, Tally, progress
from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.pacing import part_size
from tfckpt_hooks.publish.manifest import MANIFEST, Save, StagedFile, StagedStep, read_manifest
from tfckpt_hooks.publish.stage import find_local_damage
from tfckpt_hooks.publish.survey import StoredStep, find_damage, read_index
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ObjectInfo

OPERATIVE_CONFIG = "operative_config.gin"


class Source(NamedTuple):
    basename: str
    steps: list[StagedStep]  # Oldest first, all whole.
    operative_config: bytes | None


@contextlib.contextmanager
def read_source(source: Location, only_step: int | None, deadline: float) -> Iterator[Source]:
    """Only reads `source`. The uploader wants a folder for each step, so it is given links."""
    folder = Path(source.path)
    if (folder / MANIFEST).is_file() and (folder / names.INDEX).is_file():
        yield _read_loose_step(folder, only_step)
        return
    with Connection(source, deadline, None) as connection:
        inventory = take_inventory(connection).require_run()
        if only_step is None:
            steps = [s for s in inventory.steps if s.prefix not in inventory.retiring]
        else:
            steps = [inventory.require_step(only_step)]
        if not steps:
            raise SettingError(f"{source} holds no checkpoints. Give the folder that does.")
        steps = _verified(connection, steps)
    config = folder / OPERATIVE_CONFIG
    with tempfile.TemporaryDirectory(prefix="tfckpt-push-") as links:
        staged = [_link(step, folder, Path(links, step.prefix)) for step in steps]
        yield Source(inventory.basename, staged, config.read_bytes() if config.is_file() else None)


def _verified(connection: Connection, steps: list[StoredStep]) -> list[StoredStep]:
    """With each file's CRC filled in, and without shards that the index does not know."""
    store, read = connection.store, Tally()

    def with_crc(info: ObjectInfo) -> ObjectInfo:
        info = info._replace(crc=store.crc_of(info))
        read.add(info.size)
        return info

    def verify(step: StoredStep) -> StoredStep:
        infos = connection.workers.run_all(
            functools.partial(with_crc, info) for info in step.files.values()
        )
        step = step._replace(files=dict(zip(step.files, infos)))
        for problem in find_damage(store, step):
            raise CheckpointError(
                f"Step {step.step} in {connection.location} is not whole: {problem}. Nothing was "
                "pushed. Choose a whole step with --step."
            )
        shards = read_index(store, step.files[names.INDEX]).shard_count
        own = {names.INDEX, names.META, *(names.data_suffix(n, shards) for n in range(shards))}
        return step._replace(files={s: info for s, info in step.files.items() if s in own})

    with progress("Checking the source", sum(map(size_of, steps)), BYTES, read.value):
        return [verify(step) for step in steps]


def _link(step: StoredStep, source: Path, links: Path) -> StagedStep:
    links.mkdir()
    files = []
    for suffix, info in sorted(step.files.items()):
        assert info.crc is not None
        (links / suffix).symlink_to(source / info.name)
        files.append(StagedFile(suffix, info.size, info.crc))
    # The same bytes get the same part names, so a second push finds what the first sent.
    content = repr([(file.suffix, file.size, file.crc) for file in files])
    save_id = hashlib.sha256(content.encode()).hexdigest()[:16]
    size = part_size(size_of(step), CONCURRENCY)
    save = Save(step.prefix, step.step, save_id, updated_at(step), size, links)
    return StagedStep("", save, tuple(files))


def _read_loose_step(folder: Path, only_step: int | None) -> Source:
    """A step's folder that was set aside, or copied out of its stage."""
    try:
        staged = read_manifest(folder)
    except FormatError as error:
        raise CheckpointError(f"{folder} cannot be pushed: {error}.") from error
    if only_step not in (None, staged.save.step):
        raise SettingError(f"{folder} holds step {staged.save.step}. Leave --step out.")
    remote = any(file.remote for file in staged.files)
    problem = "its shards are not on this machine" if remote else find_local_damage(staged)
    if problem:
        raise CheckpointError(f"{folder} cannot be pushed: {problem}.")
    return Source(staged.save.prefix.rpartition("-")[0], [staged], None)
