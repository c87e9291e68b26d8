"""A shard is written as one or more segments, which its commit joins end to end.

So a checkpoint has the files that its Saver would write, though many hosts and threads write it.
Each segment holds whole tensors. In the stage the first has its shard's name, and the others add
their positions to that.
"""

from __future__ import annotations

import collections
from typing import Iterable, Mapping, NamedTuple

from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.formats.index import Index, add_entry, merge_indexes
from tfckpt_hooks.formats.manifest import StagedFile


class SegmentId(NamedTuple):
    shard: int
    position: int = 0

    def __str__(self) -> str:
        return f"{self.shard}.{self.position}" if self.position else str(self.shard)

    def suffix(self, shard_count: int) -> str:
        """Returns the name of its file in the stage."""
        shard = names.data_suffix(self.shard, shard_count)
        return f"{shard}.{self.position:05d}" if self.position else shard

    @property
    def remote_stem(self) -> str:
        """How the names of the objects begin that a host writes for it, among the parts."""
        return f"shard{self}-"


def by_final_file(files: Iterable[StagedFile]) -> dict[StagedFile, list[StagedFile]]:
    """Maps each file that a commit makes to its segments, in order. Most files are their own."""
    groups = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: file.suffix):
        groups[names.final_suffix(file.suffix)].append(file)
    return {_joined(suffix, segments): segments for suffix, segments in groups.items()}


def joined_index(segments: Mapping[SegmentId, Index]) -> Index:
    """Returns a checkpoint's index, given that of each segment as a bundle of its own."""
    shards: dict[int, Index] = collections.defaultdict(lambda: Index(1, {}))
    sizes: collections.Counter[int] = collections.Counter()
    for (shard, _), index in sorted(segments.items()):
        for key, entry in index.entries.items():
            moved = entry if entry.slices else entry._replace(offset=sizes[shard] + entry.offset)
            add_entry(shards[shard].entries, key, moved)
        sizes[shard] += sum(entry.size for entry in index.entries.values())
    return merge_indexes(list(shards.values()))


def _joined(suffix: str, segments: list[StagedFile]) -> StagedFile:
    checksum = crc.concatenate((segment.crc, segment.size) for segment in segments)
    return StagedFile(suffix, sum(segment.size for segment in segments), checksum)
