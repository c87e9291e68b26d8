"""The records that a stage keeps on disk."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.wire import FormatError

_FORMAT = 1
MANIFEST = "manifest.json"


class Parent(NamedTuple):
    """The committed step that a stage builds on. A manifest reads as one too."""

    run_id: str
    step: int | None
    index_crc: int | None


class Save(NamedTuple):
    """One attempt to save one step."""

    prefix: str
    step: int
    id: str
    time: float
    part_size: int
    folder: Path

    @property
    def parts(self) -> str:
        """Where in the bucket its bytes gather before the commit."""
        return f"{names.PARTS}{self.step}-{self.id}/"


class StagedFile(NamedTuple):
    suffix: str
    size: int
    crc: int
    remote: str | None = None  # The object that holds it, if a worker wrote it to the bucket.


class StagedStep(NamedTuple):
    run_id: str
    save: Save
    files: tuple[StagedFile, ...]
    # The input pipeline's state. A companion's `suffix` is its whole name in `model_dir`.
    companions: tuple[StagedFile, ...] = ()

    @property
    def index_file(self) -> StagedFile:
        return next(file for file in self.files if file.suffix == names.INDEX)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def local_size(self) -> int:
        return sum(file.size for file in (*self.files, *self.companions) if file.remote is None)

    @property
    def as_parent(self) -> Parent:
        return Parent(self.run_id, self.save.step, self.index_file.crc)


def serialize_parent(parent: Parent, **more: object) -> bytes:
    return json.dumps({"format": _FORMAT, **parent._asdict(), **more}).encode()


def serialize_manifest(staged: StagedStep) -> bytes:
    save = staged.save
    return serialize_parent(
        staged.as_parent,
        prefix=save.prefix,
        id=save.id,
        time=save.time,
        part_size=save.part_size,
        files=[file._asdict() for file in staged.files],
        companions=[file._asdict() for file in staged.companions],
    )


def read_parent(path: Path) -> Parent | None:
    try:
        record = _load(path)
        return Parent(record["run_id"], record["step"], record["index_crc"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def read_manifest(folder: Path) -> StagedStep:
    try:
        record = _load(folder / MANIFEST)
        step, time, part_size = int(record["step"]), float(record["time"]), int(record["part_size"])
        save = Save(str(record["prefix"]), step, str(record["id"]), time, part_size, folder)
        files = tuple(StagedFile(**file) for file in record["files"])
        companions = tuple(StagedFile(**file) for file in record.get("companions", ()))
        staged = StagedStep(record["run_id"], save, files, companions)
        parsed = [names.parse_file_name(f"{save.prefix}.{file.suffix}") for file in staged.files]
        sound = all(name and name.step == step for name in parsed) and part_size > 0
        # A commit consumes a remote shard, so it must be one of this save's own.
        own = all(f.remote is None or str(f.remote).startswith(save.parts) for f in staged.files)
        own = own and all(_may_accompany(save, file) for file in companions)
        if sound and own and staged.index_file.crc == record["index_crc"]:
            return staged
    except (ValueError, LookupError, TypeError, OverflowError, StopIteration):
        pass
    raise FormatError("its manifest is damaged")


def _may_accompany(save: Save, file: StagedFile) -> bool:
    """A commit overwrites it, so it must not be able to name any weights."""
    name = names.parse_file_name(file.suffix)
    of_this_step = name is not None and name.step == save.step and name.prefix != save.prefix
    is_state_file = re.fullmatch(rf"{names.STATE}_\w+", file.suffix) is not None
    return file.remote is None and (of_this_step or is_state_file)


def _load(path: Path) -> Any:
    record = json.loads(path.read_bytes())
    if record["format"] > _FORMAT:
        raise CheckpointError(f"{path} was written by a newer tfckpt-hooks. Upgrade the package.")
    return record
