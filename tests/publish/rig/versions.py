"""Tiny real checkpoints. No two versions of a step share a file."""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.formats.segments import SegmentId, joined_index

_DT_UINT8 = 4


class Version(NamedTuple):
    step: int
    label: int
    segments: dict  # Bytes and Index, by SegmentId.
    files: dict  # Bytes by suffix.

    @property
    def prefix(self):
        return prefix(self.step)

    def __repr__(self):
        return f"step {self.step} (version {self.label})"


def prefix(step):
    return f"{names.DEFAULT_BASENAME}-{step}"


@functools.lru_cache(maxsize=4096)
def make_version(step, label=0, shard_count=2, shard_size=24, joined=False):
    """If `joined`, what would be the shards are the segments of one."""
    segments, files = {}, {names.META: f"graph {step} {label}".encode()}
    for number in range(shard_count):
        data = hashlib.shake_128(f"{step} {label} {number}".encode()).digest(shard_size)
        writer = ShardWriter(lambda piece: None)
        writer.add_numbers(TensorSpec(f"w{number}", _DT_UINT8, (shard_size,)), [data])
        id = SegmentId(0, number) if joined else SegmentId(number)
        segments[id] = data, writer.index
        suffix = names.data_suffix(id.shard, 1 if joined else shard_count)
        files[suffix] = files.get(suffix, b"") + data
    index = joined_index({id: index for id, (_, index) in segments.items()})
    files[names.INDEX] = serialize_index(index)
    return Version(step, label, segments, files)
