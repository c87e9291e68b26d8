"""Judges whether a stored checkpoint is whole, proven damaged, or beyond our understanding."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Iterator, NamedTuple

from tfckpt_hooks.formats import bundle, crc, names
from tfckpt_hooks.formats.index import ShardContents, check_index_size, parse_index
from tfckpt_hooks.formats.rereading import Evidence, Unsteady, read_until_agreed
from tfckpt_hooks.formats.table import MAGIC
from tfckpt_hooks.formats.tensors import list_tensors
from tfckpt_hooks.formats.wire import FormatError, RefusedFormat, UnknownFormat
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.store import GZIPPED, ObjectInfo, ReadableStore

SIZES, CHECKSUMS, EVERY_TENSOR = range(3)
_STEP_TENSOR = b"global_step"
_INTEGER_SIZES = {3: 4, 9: 8}  # By dtype.


class Verdict(NamedTuple):
    """What a checkpoint's bytes have shown."""

    problems: list[str]  # One line for each file that is proven bad.
    unknown: str | None = None  # Why it could not be judged.
    refused: bool = False  # Unknown, and TensorFlow cannot load it either.
    index_crc: int | None = None
    global_step: int | None = None  # If it was asked for, and the checkpoint holds one.

    @property
    def whole(self) -> bool:
        return not self.problems and not self.unknown

    @property
    def may_load(self) -> bool:
        return not self.problems and not self.refused

    @property
    def objection(self) -> str | None:
        return self.problems[0] if self.problems else self.unknown


class _NotWhole(FormatError):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def examine(
    store: ReadableStore,
    checkpoint: Checkpoint,
    depth: int = CHECKSUMS,
    read_step: bool = False,
    pool: ThreadPool | None = None,
    bytes_read: Progress | None = None,
) -> Verdict:
    """Checks a checkpoint's shards against its index, each on a thread of `pool`."""

    def attempt(evidence: Evidence) -> Verdict:
        verdict = _Reading(store, depth, evidence, bytes_read).judge(checkpoint, read_step, pool)
        if not verdict.whole:
            raise _NotWhole(verdict)
        return verdict

    try:
        return read_until_agreed(attempt)
    except _NotWhole as error:
        return error.verdict
    except Unsteady:
        why = f"{checkpoint.prefix} reads differently each time. Check the disk or the network"
        return Verdict([], why)


def is_tensorflows(store: ReadableStore, checkpoint: Checkpoint) -> bool:
    """Tells whether its index, or its V1 files, end as TensorFlow's do."""
    files = checkpoint.files.items()
    tables = [i for s, i in files if s == names.INDEX or (checkpoint.is_v1 and s != names.META)]
    shards = re.search("-of-([0-9]{5})$", tables[0].name) if tables else None

    def attempt(evidence: Evidence) -> bool:
        for info in tables:
            start = max(0, info.size - len(MAGIC))
            if info.gzipped or evidence.note(store.read(info, start, info.size)) != MAGIC:
                raise FormatError
        return True

    try:
        return len(tables) == (int(shards[1]) if shards else 1) and read_until_agreed(attempt)
    except FormatError:
        return False


def find_shard_damage(
    store: ReadableStore, shard: ObjectInfo, contents: ShardContents
) -> str | None:
    """Says, from one reading, what is wrong with a shard that one of our own saves wrote."""
    reading = _Reading(store, CHECKSUMS, Evidence(), None)
    return _wrong_size(shard, contents) or reading.wrong_bytes(shard, contents)


def _wrong_size(shard: ObjectInfo, contents: ShardContents) -> str | None:
    size = bundle.shard_size(contents)
    return None if shard.size == size else f"has {shard.size:,} bytes where the index says {size:,}"


@dataclasses.dataclass
class _Reading:
    """One pass over a checkpoint's files."""

    _store: ReadableStore
    _depth: int
    _evidence: Evidence
    _bytes_read: Progress | None

    def judge(self, checkpoint: Checkpoint, read_step: bool, pool: ThreadPool | None) -> Verdict:
        prefix, info = checkpoint.prefix, checkpoint.index_file
        if checkpoint.is_v1 and not is_tensorflows(self._store, checkpoint):
            return Verdict([], f"{prefix} is cut short, or is no TensorFlow checkpoint", True)
        if checkpoint.is_v1:
            return Verdict([], f"{prefix} is in the V1 format, which this package does not read")
        for suffix, file in checkpoint.files.items():
            if file.gzipped and suffix != names.META:
                return Verdict([], f"{file.name} {GZIPPED}", refused=True)
        if info is None:
            return Verdict([f"{prefix}.{names.INDEX} is missing"])
        try:
            check_index_size(info.size)
            data = b"".join(self._read(info, 0, info.size))
            index = parse_index(data)
            list_tensors(index)  # A checksum proves nothing about an entry that makes no sense.
        except UnknownFormat as error:
            why = f"{info.name} is not read: {error}"
            return Verdict([], why, isinstance(error, RefusedFormat), self._crc_of(info))
        except FormatError as error:
            return Verdict([f"{info.name} is damaged: {error}"])

        def check(number: int, contents: ShardContents) -> str | None:
            suffix = names.data_suffix(number, index.shard_count)
            problem = self._find_damage(checkpoint.files.get(suffix), contents)
            return problem and f"{prefix}.{suffix} {problem}"

        checks = (functools.partial(check, *shard) for shard in enumerate(index.by_shard()))
        problems = list(filter(None, pool.run_all(checks) if pool else (c() for c in checks)))
        verdict = Verdict(problems, index_crc=crc.crc32c(data))
        entry = index.entries.get(_STEP_TENSOR) if read_step and not problems else None
        if entry is None or entry.size != _INTEGER_SIZES.get(entry.dtype):
            return verdict
        shard = checkpoint.files[names.data_suffix(entry.shard, index.shard_count)]
        data = b"".join(self._read(shard, entry.offset, entry.offset + entry.size))
        if crc.crc32c(data) != entry.crc:
            problem = f"{shard.name} is damaged: tensor global_step fails its checksum"
            return verdict._replace(problems=[problem])
        return verdict._replace(global_step=int.from_bytes(data, "little", signed=True))

    def wrong_bytes(self, shard: ObjectInfo, contents: ShardContents) -> str | None:
        read = functools.partial(self._read, shard)
        try:
            if self._depth != EVERY_TENSOR:
                if bundle.shard_crc(contents, read, shard.size) == self._crc_of(shard):
                    return None
                if bundle.is_packed(contents, shard.size):
                    return "is damaged: its checksum does not match the index"
            bundle.check_tensors(contents, read)
        except FormatError as error:
            return f"is damaged: {error}"
        return None

    def _find_damage(self, shard: ObjectInfo | None, contents: ShardContents) -> str | None:
        """Says what is wrong with any shard. TensorFlow minds only the bytes of its tensors."""
        if shard is None:
            return "is missing" if contents else None
        wrong_size = _wrong_size(shard, contents)
        if shard.size < bundle.shard_size(contents) or (self._depth == SIZES and not wrong_size):
            return wrong_size
        wrong_bytes = self.wrong_bytes(shard, contents)
        return wrong_bytes and (wrong_size or wrong_bytes)

    def _crc_of(self, info: ObjectInfo) -> int:
        chunks = self._read(info, 0, info.size)
        return crc.crc32c_of_chunks(chunks) if info.crc is None else info.crc

    def _read(self, info: ObjectInfo, start: int, end: int) -> Iterator[bytes]:
        for chunk in self._store.read_chunks(info, start, end):
            self._evidence.note((info.name, start, crc.crc32c(chunk)))
            if self._bytes_read:
                self._bytes_read.advance(len(chunk))
            yield chunk
