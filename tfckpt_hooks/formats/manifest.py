"""Reads and writes the records that a stage keeps on disk."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

from tfckpt_hooks.formats import names, records
from tfckpt_hooks.formats.rereading import Evidence, read_until_agreed
from tfckpt_hooks.formats.state import UnscheduledSave, parse_unscheduled
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.retry import retry_at_once

T = TypeVar("T")
MANIFEST = "manifest.json"
NONFINITE = "nonfinite"
EARLY_INDEX = "index-unsynced"  # For the upload. The real one vouches for files that are synced.
_MAX_RECORD_BYTES = 32 * 2**20  # A shard takes about 200 bytes.
_MAX_PARTS = 10**6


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
    unscheduled: UnscheduledSave | None = None  # If it was out of turn.
    index_name: str = names.INDEX

    @property
    def is_timed(self) -> bool:
        return bool(self.unscheduled and self.unscheduled.timed)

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
    fields = {**parent._asdict(), **more}
    return records.encode(**fields, check=records.checksum(fields))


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
        **({"extra": save.unscheduled} if save.unscheduled else {}),
    )


def read_parent(path: Path) -> Parent | None:
    try:
        return _load(path, _build_parent)
    except (FileNotFoundError, FormatError):
        return None


def read_manifest(folder: Path) -> StagedCheckpoint:
    return _load(folder / MANIFEST, functools.partial(_build_manifest, folder))


def _build_parent(record: dict[str, Any]) -> Parent:
    step, index_crc = map(records.optional_count, (record["step"], record["index_crc"]))
    return Parent(records.identifier(record["run_id"]), step, index_crc)


def _build_manifest(folder: Path, record: dict[str, Any]) -> StagedCheckpoint:
    save = SaveAttempt(
        prefix=records.text(record["prefix"]),
        step=records.count(record["step"]),
        id=records.identifier(record["id"]),
        time=records.seconds(record["time"]),
        part_size=records.count(record["part_size"]),
        folder=folder,
        unscheduled=parse_unscheduled(record["extra"]) if "extra" in record else None,
    )
    files, companions = (
        tuple(
            StagedFile(
                f["suffix"], records.count(f["size"]), records.count(f["crc"]), f.get("remote")
            )
            for f in record.get(key, ())
        )
        for key in ("files", "companions")
    )
    staged = StagedCheckpoint(records.identifier(record["run_id"]), save, files, companions)
    suffixes = {file.suffix for file in (*files, *companions)}
    records.require(
        len(suffixes) == len(files) + len(companions)
        and save.prefix.isprintable()
        and all(_belongs_to(save, file) for file in files)
        and all(may_accompany(save, file) for file in companions)
        and names.INDEX in suffixes
        and staged.index_file.crc == record["index_crc"]
        and staged.size < save.part_size * _MAX_PARTS
    )
    return staged


def _belongs_to(save: SaveAttempt, file: StagedFile) -> bool:
    name = names.parse_file_name(f"{save.prefix}.{names.final_suffix(file.suffix)}")
    remote = file.remote
    if not name or (name.prefix, name.step) != (save.prefix, save.step):
        return False
    # A commit consumes a remote shard, so it must be one of this save's own.
    return remote is None or (
        file.suffix.startswith("data-") and remote.startswith(save.parts) and ".." not in remote
    )


def may_accompany(save: SaveAttempt, file: StagedFile) -> bool:
    """Tells whether a file may be a companion. A commit overwrites it, so it is no weights."""
    name = names.parse_file_name(file.suffix)
    of_this_step = name is not None and name.step == save.step and name.prefix != save.prefix
    is_state_file = re.fullmatch(rf"{names.STATE}_\w+", file.suffix) is not None
    return file.remote is None and (of_this_step or is_state_file)


def _load(path: Path, build: Callable[[dict[str, Any]], T]) -> T:
    def checked(record: dict[str, Any]) -> T:
        check = record.pop("check", None)  # The first release wrote none.
        records.require(check in (None, records.checksum(record)))
        return build(record)

    def attempt(evidence: Evidence) -> T:
        is_readable = path.stat().st_size <= _MAX_RECORD_BYTES and not path.is_dir()
        data = retry_at_once(path.read_bytes, (OSError,)) if is_readable else b""
        found = records.decode(evidence.note(data), checked, path, _MAX_RECORD_BYTES)
        if found is None:
            raise FormatError("its manifest is damaged")
        return found

    return read_until_agreed(attempt)
