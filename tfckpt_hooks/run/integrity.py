"""Whether a stored checkpoint is whole, proven damaged, or beyond our judging."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from tfckpt_hooks.formats import bundle, crc, names
from tfckpt_hooks.formats.index import Index, ShardContents, check_index_size, parse_index
from tfckpt_hooks.formats.table import MAGIC
from tfckpt_hooks.formats.tensors import list_tensors
from tfckpt_hooks.formats.wire import FormatError, RefusedFormat, UnknownFormat
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.store import GZIPPED, ObjectInfo, Page, ReadableStore

SIZES, CHECKSUMS, EVERY_TENSOR = range(3)
_MOST_READS = 5
_STEP_TENSOR = b"global_step"
_INTEGER_SIZES = {3: 4, 9: 8}  # By dtype.


class Verdict(NamedTuple):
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


def examine(
    store: ReadableStore,
    step: Checkpoint,
    depth: int = CHECKSUMS,
    read_step: bool = False,
    pool: ThreadPool | None = None,
    bytes_read: Progress | None = None,
) -> Verdict:
    """One bad read proves nothing: a verdict against it needs two that gave the same bytes."""
    earlier = []
    for _ in range(_MOST_READS):
        reads = _NotingReads(store, bytes_read)
        verdict = _examine_once(reads, step, depth, read_step, pool)
        if verdict.whole or (verdict, reads.seen) in earlier:
            return verdict
        earlier.append((verdict, reads.seen))
    return Verdict([], f"{step.prefix} reads differently each time. Check the disk or the network")


def is_tensorflows(store: ReadableStore, step: Checkpoint) -> bool:
    """By the last bytes of its index, or of its V1 files. Other programs use the same names."""
    tables = [
        i for s, i in step.files.items() if s == names.INDEX or (step.is_v1 and s != names.META)
    ]
    shards = re.search("-of-([0-9]{5})$", tables[0].name) if tables else None
    return len(tables) == (int(shards[1]) if shards else 1) and all(
        not info.gzipped and store.read(info, max(0, info.size - len(MAGIC)), info.size) == MAGIC
        for info in tables
    )


def find_shard_damage(
    store: ReadableStore, shard: ObjectInfo, contents: ShardContents
) -> str | None:
    """Says, from one reading, what is wrong with a shard that one of our own saves wrote."""
    return _wrong_size(shard, contents) or _wrong_bytes(store, shard, contents, CHECKSUMS)


def _find_damage(
    store: ReadableStore, shard: ObjectInfo | None, contents: ShardContents, depth: int
) -> str | None:
    """Says what is wrong with any shard. TensorFlow minds only the bytes of its tensors."""
    if shard is None:
        return "is missing" if contents else None
    wrong_size = _wrong_size(shard, contents)
    if shard.size < bundle.shard_size(contents) or (depth == SIZES and not wrong_size):
        return wrong_size
    wrong_bytes = _wrong_bytes(store, shard, contents, depth)
    return wrong_bytes and (wrong_size or wrong_bytes)


def _wrong_size(shard: ObjectInfo, contents: ShardContents) -> str | None:
    size = bundle.shard_size(contents)
    return None if shard.size == size else f"has {shard.size:,} bytes where the index says {size:,}"


def _wrong_bytes(
    store: ReadableStore, shard: ObjectInfo, contents: ShardContents, depth: int
) -> str | None:
    read = functools.partial(store.read_chunks, shard)
    try:
        if depth != EVERY_TENSOR:
            if bundle.shard_crc(contents, read, shard.size) == store.crc_of(shard):
                return None
            if bundle.is_packed(contents, shard.size):
                return "is damaged: its checksum does not match the index"
        bundle.check_tensors(contents, read)
    except FormatError as error:
        return f"is damaged: {error}"
    return None


def _examine_once(
    store: ReadableStore, step: Checkpoint, depth: int, read_step: bool, pool: ThreadPool | None
) -> Verdict:
    if step.is_v1 and not is_tensorflows(store, step):
        return Verdict([], f"{step.prefix} is cut short, or is no TensorFlow checkpoint", True)
    if step.is_v1:
        return Verdict([], f"{step.prefix} is in the V1 format, which this package does not read")
    for suffix, info in step.files.items():
        if info.gzipped and suffix != names.META:
            return Verdict([], f"{info.name} {GZIPPED}", refused=True)
    if step.index_file is None:
        return Verdict([f"{step.prefix}.{names.INDEX} is missing"])
    try:
        check_index_size(step.index_file.size)
        data = store.read_all(step.index_file)
        index = parse_index(data)
        list_tensors(index)  # A checksum proves nothing about an entry that we do not understand.
    except UnknownFormat as error:
        why = f"{step.index_file.name} is not read: {error}"
        return Verdict([], why, isinstance(error, RefusedFormat), store.crc_of(step.index_file))
    except FormatError as error:
        return Verdict([f"{step.index_file.name} is damaged: {error}"])

    def check(number: int, contents: ShardContents) -> str | None:
        suffix = names.data_suffix(number, index.shard_count)
        problem = _find_damage(store, step.files.get(suffix), contents, depth)
        return problem and f"{step.prefix}.{suffix} {problem}"

    checks = (functools.partial(check, *shard) for shard in enumerate(index.by_shard()))
    problems = list(filter(None, pool.run_all(checks) if pool else (c() for c in checks)))
    verdict = Verdict(problems, index_crc=crc.crc32c(data))
    return _with_global_step(store, step, index, verdict) if read_step and not problems else verdict


def _with_global_step(
    store: ReadableStore, step: Checkpoint, index: Index, verdict: Verdict
) -> Verdict:
    entry = index.entries.get(_STEP_TENSOR)
    if entry is None or entry.size != _INTEGER_SIZES.get(entry.dtype):
        return verdict
    shard = step.files[names.data_suffix(entry.shard, index.shard_count)]
    data = store.read(shard, entry.offset, entry.offset + entry.size)
    if crc.crc32c(data) != entry.crc:
        return verdict._replace(
            problems=[f"{shard.name} is damaged: tensor global_step fails its checksum"]
        )
    return verdict._replace(global_step=int.from_bytes(data, "little", signed=True))


class _NotingReads(ReadableStore):
    def __init__(self, inner: ReadableStore, bytes_read: Progress | None) -> None:
        self.seen: set[tuple[str, int, int]] = set()
        self._inner = inner
        self._bytes_read = bytes_read

    def url(self, name: str) -> str:
        return self._inner.url(name)

    def now(self) -> float:
        return self._inner.now()

    def stat(self, name: str) -> ObjectInfo | None:
        return self._inner.stat(name)

    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        return self._inner.list_page(prefix, recursive, token)

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        data = self._inner.read(info, start, end)
        self.seen.add((info.name, start, crc.crc32c(data)))
        if self._bytes_read:
            self._bytes_read.advance(len(data))
        return data
