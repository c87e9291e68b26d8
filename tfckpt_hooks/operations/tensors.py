"""Lists, locates and selects a checkpoint's tensors, from its index."""

from __future__ import annotations

import collections
import fnmatch
import functools
from typing import Any, Sequence

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.formats import bundle
from tfckpt_hooks.formats.index import Index, ShardContents, tensor_name
from tfckpt_hooks.formats.names import data_suffix
from tfckpt_hooks.formats.rereading import Evidence, read_until_agreed
from tfckpt_hooks.formats.tensors import Part, Tensor, is_optimizer_state, list_tensors
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.operations.results import TensorInfo
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.store import GZIPPED, ObjectInfo
from tfckpt_hooks.transfer.scan import ByteRange


def read_tensors(reader: RunReader, checkpoint: Checkpoint) -> tuple[Index, list[Tensor]]:
    url = reader.url(checkpoint.prefix)
    if checkpoint.index_file is None:
        problem = "is in the V1 format" if checkpoint.is_v1 else "has no index"
        raise CheckpointError(f"{url} {problem}. Choose another checkpoint with --step.")
    try:
        index = reader.read_index(checkpoint.index_file)
        return index, list_tensors(index)
    except FormatError as error:
        raise CheckpointError(f"The index of {url} cannot be read: {error}.") from error


def range_of(checkpoint: Checkpoint, index: Index, part: Part) -> ByteRange:
    """Finds one part's stored bytes, or raises FormatError. The CRC is the index's."""
    entry, suffix = part.entry, data_suffix(part.entry.shard, index.shard_count)
    shard = checkpoint.files.get(suffix)
    if shard and shard.gzipped:
        raise FormatError(f"{shard.name} {GZIPPED}")
    if shard is None or shard.size < entry.offset + entry.size:
        raise FormatError(f"{checkpoint.prefix}.{suffix} is missing or damaged")
    return ByteRange(f"Tensor {tensor_name(part.key)}", shard, entry.offset, entry.size, entry.crc)


def ranges_of(
    reader: RunReader, checkpoint: Checkpoint, index: Index, tensors: Sequence[Tensor]
) -> dict[bytes, ByteRange]:
    """Finds each part of the tensors, by its key, with the CRC of its very bytes."""

    def stored_crcs(shard: ObjectInfo, contents: ShardContents, seen: Evidence) -> list[int]:
        return bundle.stored_crcs(
            contents, lambda *at: map(seen.note, reader.read_chunks(shard, *at))
        )

    found: dict[bytes, ByteRange] = {}
    by_shard: dict[ObjectInfo, ShardContents] = collections.defaultdict(list)
    try:
        for part in (part for tensor in tensors for part in tensor.parts):
            found[part.key] = range_of(checkpoint, index, part)
            by_shard[found[part.key].source].append((part.key, part.entry))
        for shard, contents in by_shard.items():
            checksums = read_until_agreed(functools.partial(stored_crcs, shard, contents))
            for (key, _), checksum in zip(contents, checksums):
                found[key] = found[key]._replace(crc=checksum)
    except FormatError as error:
        raise CheckpointError(
            f"{reader.url(checkpoint.prefix)} cannot be read: {error}. "
            "Choose another checkpoint with --step."
        ) from error
    return found


def describe(reader: RunReader, checkpoint: Checkpoint) -> list[TensorInfo]:
    _, tensors = read_tensors(reader, checkpoint)
    prefix, every = checkpoint.prefix, {tensor.name for tensor in tensors}
    return [
        TensorInfo(prefix, t.name, t.shape, t.dtype, t.size, is_optimizer_state(t.name, every))
        for t in tensors
    ]


class Selection:
    """Which tensors an export takes."""

    def __init__(self, include: Any, exclude: Any, slots: bool) -> None:
        self._include, self._exclude, self._slots = _globs(include), _globs(exclude), slots

    def of(self, tensors: list[Tensor], needed: Sequence[str] = ()) -> list[Tensor]:
        """Returns the selected tensors. A pattern that matches nothing raises, as a likely typo."""
        names = {tensor.name for tensor in tensors}

        def matching(pattern: str) -> set[str]:
            found = {n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern)}
            if not found:
                known = some_of(sorted(names))
                raise SettingError(f"No tensor matches {pattern!r}. There are: {known}.")
            return found

        wanted = set().union(*map(matching, self._include)) if self._include else set(names)
        wanted = wanted.union(names.intersection(needed)).difference(*map(matching, self._exclude))
        wanted -= {name for name in wanted if not self._slots and is_optimizer_state(name, names)}
        if not wanted:
            raise SettingError("No tensor is left to export. `tfckpt show` lists them.")
        return [tensor for tensor in tensors if tensor.name in wanted]


def _globs(value: Any) -> list[str]:
    globs = list(value) if isinstance(value, (list, tuple, set)) else [value] if value else []
    if not all(isinstance(glob, str) for glob in globs):
        raise SettingError(f"include and exclude take a glob or a list of them, not {value!r}.")
    return globs
