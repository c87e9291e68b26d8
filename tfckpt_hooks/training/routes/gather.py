"""Route "gather": the client fetches the snapshot in bounded pieces, and writes the bundle."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from typing import Any, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.policy.pieces import Span, cut
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.patches.quick_ops import add_op
from tfckpt_hooks.training.routes.base import Route, write_shards
from tfckpt_hooks.training.snapshot.plan import Shard
from tfckpt_hooks.training.snapshot.snapshot import Measure, Snapshot
from tfckpt_hooks.training.snapshot.switchboard import Switchboard, call_patiently

# A piece is copied several times on its way out of gRPC, so these two bound the client's memory.
_PIECE_BYTES = 8 * MIB
_SHARDS_AT_ONCE = 4


class Fetcher:
    """Fetches any part of one shard: the call says how much of each tensor is wanted."""

    def __init__(self, shard: Shard, board: Switchboard) -> None:
        self._shard = shard
        self._line = board.add_line(shard.host)
        with tf.device(shard.host):
            bounds = tf.unstack(tf.reshape(self._line.numbers, [2 * len(shard.items), 1]))
            flat = tf.constant([-1], tf.int64)
        by_dtype = collections.defaultdict(list)
        for item, source, start, count in zip(
            shard.items, shard.sources, bounds[::2], bounds[1::2]
        ):
            with shard.beside(item):
                values = add_op("Reshape", source, flat)
                by_dtype[item.dtype.name].append(add_op("Slice", values, start, count))
        self._dtypes = list(by_dtype)
        with tf.device(shard.host):
            for slices in by_dtype.values():
                self._line.add_output(tf.concat(slices, 0))

    def pieces(self, snapshot: Snapshot) -> Iterator[tuple[int, Any]]:
        """Yields (position, values), at least once for each tensor, in order."""
        for spans in cut(map(_extent, snapshot.measures[self._shard.number]), _PIECE_BYTES):
            fetched = dict(zip(self._dtypes, self._fetch(snapshot, spans)))
            for span in spans:
                dtype = self._shard.items[span.position].dtype.name
                yield span.position, fetched[dtype][: span.length]
                fetched[dtype] = fetched[dtype][span.length :]
            snapshot.note_progress()

    def _fetch(self, snapshot: Snapshot, spans: list[Span]) -> list[Any]:
        bounds = np.zeros((len(self._shard.items), 2), np.int64)
        for span in spans:
            bounds[span.position] = span.start, span.length
        return call_patiently(self._line, snapshot, bounds, self._shard)


class GatherRoute(Route):
    def __init__(self, shards: list[Shard], board: Switchboard, clock: Clock) -> None:
        opaque = [item.name for s in shards for item in s.items if item.dtype == tf.variant]
        if opaque:
            raise CheckpointError(
                f"{', '.join(opaque)} cannot be fetched from a worker, being of dtype variant (an "
                "iterator's state, say). Take it out of this Saver, and save it with "
                "CheckpointInputPipelineHook or a Saver of its own."
            )
        self._shards = shards
        self._clock = clock
        self._fetchers = [Fetcher(shard, board) for shard in shards]

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        self.gather(pending, snapshot, self._shards)

    def gather(self, pending: PendingCheckpoint, snapshot: Snapshot, shards: list[Shard]) -> None:
        """Leaves off any shard that reaches `pending` by another way meanwhile."""
        pending.reserve(sum(map(snapshot.size_of, shards)))
        write_shards(
            self._clock, shards, functools.partial(self._write, pending, snapshot), _SHARDS_AT_ONCE
        )

    def _write(self, pending: PendingCheckpoint, snapshot: Snapshot, shard: Shard) -> None:
        if pending.has_shard(shard.number):
            return
        path = pending.shard_path(shard.number)
        pieces = itertools.takewhile(
            lambda _: not pending.has_shard(shard.number),
            self._fetchers[shard.number].pieces(snapshot),
        )
        with snapshot.working_on(shard, path), open(path, "wb") as file:
            writer = ShardWriter(file.write)
            for position, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
                item, shape = shard.items[position], snapshot.measures[shard.number][position].shape
                spec = TensorSpec(item.name, item.dtype.as_datatype_enum, shape, item.slice_spec)
                if item.dtype == tf.string:
                    writer.add_strings(spec, [value for _, values in group for value in values])
                else:
                    writer.add_numbers(spec, (values.tobytes() for _, values in group))
        pending.add_shard(shard.number, writer.index)


def _extent(measure: Measure) -> tuple[int, int]:
    elements = math.prod(measure.shape)
    return elements, max(1, measure.size // max(1, elements))
