"""Finds a staged shard's segments from its index, where no manifest lists them."""

from __future__ import annotations

import functools

from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import Index, ShardContents
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedFile
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.store import read_file_range


def find_segments(save: SaveAttempt, index: Index, reader: RunReader) -> list[StagedFile]:
    """Returns those of every shard. Raises FileNotFoundError if one is missing."""
    return [
        segment
        for shard, contents in enumerate(index.by_shard())
        for segment in _find_shard(save, shard, index.shard_count, contents, reader)
    ]


def _find_shard(
    save: SaveAttempt, shard: int, shard_count: int, contents: ShardContents, reader: RunReader
) -> list[StagedFile]:
    segments: list[StagedFile] = []
    rest = contents
    while rest:
        found = _find_segment(save, SegmentId(shard, len(segments)), shard_count, rest, reader)
        if found is None:  # A commit that was cut short may have joined them under the final name.
            suffix = names.data_suffix(shard, shard_count)
            placed = reader.stat(f"{save.prefix}.{suffix}")
            if not placed or reader.find_shard_damage(placed, contents):
                raise FileNotFoundError(save.folder / suffix)
            remote = f"{save.parts}placed-{suffix}"
            return [StagedFile(suffix, placed.size, reader.crc_of(placed), remote)]
        segments.append(found)
        rest = bundle.split_contents(rest, found.size)[1]
    return segments


def _find_segment(
    save: SaveAttempt, id: SegmentId, shard_count: int, rest: ShardContents, reader: RunReader
) -> StagedFile | None:
    """Looks for a file, or else a host's object, that holds the first tensors of `rest`."""
    path = save.folder / id.suffix(shard_count)
    # The largest first, since one piece of a segment may hold whole tensors too.
    for info in sorted(reader.objects(save.parts + id.remote_stem), key=lambda i: -i.size):
        if path.is_file() and path.stat().st_size >= info.size:
            break
        if not reader.find_shard_damage(info, bundle.split_contents(rest, info.size)[0]):
            return StagedFile(path.name, info.size, reader.crc_of(info), info.name)
    if path.is_file():
        size = path.stat().st_size
        own = bundle.split_contents(rest, size)[0]
        if bundle.shard_size(own) == size:
            checksum = bundle.shard_crc(own, functools.partial(read_file_range, path))
            return StagedFile(path.name, size, checksum)
    return None
