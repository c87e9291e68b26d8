"""The records that a stage keeps on disk."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.formats.state import Extra, parse_extra
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.retry import retry_at_once

_FORMAT = 1
MANIFEST = "manifest.json"
NONFINITE = "nonfinite"
EARLY_INDEX = "index-unsynced"  # For the upload. The real one vouches for files that are synced.
_MAX_RECORD_BYTES = 32 * 2**20  # A shard takes about 200 bytes.
_MAX_PARTS = 10**6
_GARBLED = (ValueError, LookupError, TypeError, OverflowError, RecursionError, StopIteration)


class Parent(NamedTuple):
    """The committed step that a stage builds on. A manifest reads as one too."""

    run_id: str
    step: int | None
    # With no step: 0 for a fresh start, a seed's own number, or None if unknown.
    index_crc: int | None


class SaveAttempt(NamedTuple):
    """One attempt to save one step."""

    prefix: str
    step: int
    id: str
    time: float
    part_size: int
    folder: Path
    stem: str = ""  # What the names of the files in `folder` have before their suffixes.
    extra: Extra | None = None  # If it was out of turn.
    index_name: str = names.INDEX

    @property
    def is_timed(self) -> bool:
        return bool(self.extra and self.extra.timed)

    @property
    def aside(self) -> str:
        """Where in the bucket it is kept if its weights are not finite."""
        return f"{names.NONFINITE}{self.step}-{self.id}/"

    def path_of(self, suffix: str) -> Path:
        return self.folder / (self.stem + (self.index_name if suffix == names.INDEX else suffix))

    @property
    def parts(self) -> str:
        """Where in the bucket its bytes gather before the commit."""
        return f"{names.PARTS}{self.step}-{self.id}/"


class StagedFile(NamedTuple):
    suffix: str
    size: int
    crc: int
    remote: str | None = None  # The object that holds it, if a worker wrote it to the bucket.


class StagedCheckpoint(NamedTuple):
    run_id: str
    save: SaveAttempt
    files: tuple[StagedFile, ...]
    # The input pipeline's state. A companion's `suffix` is its whole name in `model_dir`.
    companions: tuple[StagedFile, ...] = ()
    is_finite: bool = True  # Or else its folder holds NONFINITE, and it is never committed.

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
    record = {"format": _FORMAT, **parent._asdict(), **more}
    return json.dumps({**record, "check": _checksum(record)}).encode()


def serialize_manifest(staged: StagedCheckpoint) -> bytes:
    save = staged.save
    return serialize_parent(
        staged.as_parent,
        prefix=save.prefix,
        id=save.id,
        time=save.time,
        part_size=save.part_size,
        files=[file._asdict() for file in staged.files],
        companions=[file._asdict() for file in staged.companions],
        **({"extra": save.extra} if save.extra else {}),
    )


def read_parent(path: Path) -> Parent | None:
    try:
        record = _load(path)
        parent = Parent(record["run_id"], record["step"], record["index_crc"])
    except (FileNotFoundError, IsADirectoryError, *_GARBLED):
        return None
    numbers = [n for n in (parent.step, parent.index_crc) if n is not None]
    return parent if is_id(parent.run_id) and all(map(_is_count, numbers)) else None


def read_manifest(folder: Path, edited_too: bool = False) -> StagedCheckpoint:
    try:
        record = _load(folder / MANIFEST, edited_too)
        time = float(record["time"])
        save = SaveAttempt(
            record["prefix"], record["step"], record["id"], time, record["part_size"], folder
        )
        save = save._replace(extra=parse_extra(record["extra"]) if "extra" in record else None)
        files = tuple(StagedFile(**file) for file in record["files"])
        companions = tuple(StagedFile(**file) for file in record.get("companions", ()))
        staged = StagedCheckpoint(record["run_id"], save, files, companions)
        if _is_sound(staged) and staged.index_file.crc == record["index_crc"]:
            return staged
    except (IsADirectoryError, *_GARBLED):
        pass
    raise FormatError("its manifest is damaged")


def _is_sound(staged: StagedCheckpoint) -> bool:
    save, every = staged.save, (*staged.files, *staged.companions)
    numbers = [save.step, save.part_size, *(n for file in every for n in (file.size, file.crc))]
    parsed = [names.parse_file_name(save.prefix + "." + file.suffix) for file in staged.files]
    return (
        is_id(staged.run_id)
        and is_id(save.id)
        and math.isfinite(save.time)
        and all(map(_is_count, numbers))
        and staged.size < save.part_size * _MAX_PARTS
        and save.prefix.isprintable()
        and len({file.suffix for file in every}) == len(every)
        and all(name and (name.prefix, name.step) == (save.prefix, save.step) for name in parsed)
        # A commit consumes a remote shard, so it must be one of this save's own.
        and all(f.remote is None or _is_part_of(save, f) for f in staged.files)
        and all(may_accompany(save, file) for file in staged.companions)
    )


def _is_part_of(save: SaveAttempt, file: StagedFile) -> bool:
    remote = str(file.remote)
    return file.suffix.startswith("data-") and remote.startswith(save.parts) and ".." not in remote


def is_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[\w-]{1,64}", value) is not None


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def may_accompany(save: SaveAttempt, file: StagedFile) -> bool:
    """A commit overwrites it, so it must not be able to name any weights."""
    name = names.parse_file_name(file.suffix)
    of_this_step = name is not None and name.step == save.step and name.prefix != save.prefix
    is_state_file = re.fullmatch(rf"{names.STATE}_\w+", file.suffix) is not None
    return file.remote is None and (of_this_step or is_state_file)


def _load(path: Path, edited_too: bool = False) -> Any:
    def read() -> Any:
        if path.stat().st_size > _MAX_RECORD_BYTES:
            raise ValueError(path)
        record = dict(json.loads(path.read_bytes()))
        check = record.pop("check", None)  # The first release wrote none.
        if record["format"] > _FORMAT:
            raise CheckpointError(
                f"{path} was written by a newer tfckpt-hooks. Upgrade the package."
            )
        if not edited_too and check not in (None, _checksum(record)):
            raise ValueError(path)
        return record

    return retry_at_once(read, (OSError, CheckpointError, *_GARBLED))


def _checksum(record: object) -> int:
    return crc.crc32c(json.dumps(record, sort_keys=True).encode())
