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
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.patches.quick_ops import add_op
from tfckpt_hooks.training.routes.base import Route, write_segments
from tfckpt_hooks.training.snapshot.plan import Segment
from tfckpt_hooks.training.snapshot.snapshot import Measure, Snapshot
from tfckpt_hooks.training.snapshot.switchboard import Switchboard, call_patiently

_SEGMENTS_AT_ONCE = 4  # With the size of a piece, this bounds the client's memory.


class Fetcher:
    """Fetches any part of one segment: the call says how much of each tensor is wanted."""

    def __init__(self, segment: Segment, board: Switchboard) -> None:
        self._segment = segment
        self._line = board.add_line(segment.host)
        with tf.device(segment.host):
            bounds = tf.unstack(tf.reshape(self._line.numbers, [2 * len(segment.items), 1]))
            flat = tf.constant([-1], tf.int64)
        by_dtype = collections.defaultdict(list)
        for item, source, start, count in zip(
            segment.items, segment.sources, bounds[::2], bounds[1::2]
        ):
            with segment.beside(item):
                values = add_op("Reshape", source, flat)
                by_dtype[item.dtype.name].append(add_op("Slice", values, start, count))
        self._dtypes = list(by_dtype)
        with tf.device(segment.host):
            for slices in by_dtype.values():
                self._line.add_output(tf.concat(slices, 0))

    def pieces(self, snapshot: Snapshot) -> Iterator[tuple[int, Any]]:
        """Yields (position, values), at least once for each tensor, in order."""
        extents = map(_extent, snapshot.measures[self._segment.number])
        for spans in cut(extents, self._segment.placer.thresholds.gathered_piece):
            fetched = dict(zip(self._dtypes, self._fetch(snapshot, spans)))
            for span in spans:
                dtype = self._segment.items[span.position].dtype.name
                yield span.position, fetched[dtype][: span.length]
                fetched[dtype] = fetched[dtype][span.length :]
            snapshot.note_progress()

    def _fetch(self, snapshot: Snapshot, spans: list[Span]) -> list[Any]:
        bounds = np.zeros((len(self._segment.items), 2), np.int64)
        for span in spans:
            bounds[span.position] = span.start, span.length
        return call_patiently(self._line, snapshot, bounds, self._segment)


class GatherRoute(Route):
    def __init__(self, segments: list[Segment], board: Switchboard, clock: Clock) -> None:
        opaque = [item.name for s in segments for item in s.items if item.dtype == tf.variant]
        if opaque:
            raise CheckpointError(
                f"{', '.join(opaque)} cannot be fetched from a worker, being of dtype variant (an "
                "iterator's state, say). Take it out of this Saver, and save it with "
                "CheckpointInputPipelineHook or a Saver of its own."
            )
        self._segments = segments
        self._clock = clock
        self._fetchers = [Fetcher(segment, board) for segment in segments]

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        self.gather(pending, snapshot, self._segments)

    def gather(
        self, pending: PendingCheckpoint, snapshot: Snapshot, segments: list[Segment]
    ) -> None:
        """Stages these segments, but for any that reaches `pending` by another way meanwhile."""
        pending.reserve(sum(map(snapshot.size_of, segments)))
        write = functools.partial(self._write, pending, snapshot)
        write_segments(self._clock, segments, write, _SEGMENTS_AT_ONCE)

    def _write(self, pending: PendingCheckpoint, snapshot: Snapshot, segment: Segment) -> None:
        if pending.has_segment(segment.id):
            return
        path = pending.segment_path(segment.id)
        pieces = itertools.takewhile(
            lambda _: not pending.has_segment(segment.id),
            self._fetchers[segment.number].pieces(snapshot),
        )
        with snapshot.working_on(segment, path), open(path, "wb") as file:
            writer = ShardWriter(file.write)
            for position, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
                item = segment.items[position]
                shape = snapshot.measures[segment.number][position].shape
                spec = TensorSpec(item.name, item.dtype.as_datatype_enum, shape, item.slice_spec)
                if item.dtype == tf.string:
                    writer.add_strings(spec, [value for _, values in group for value in values])
                else:
                    writer.add_numbers(spec, (values.tobytes() for _, values in group))
        pending.add_segment(segment.id, writer.index)


def _extent(measure: Measure) -> tuple[int, int]:
    elements = math.prod(measure.shape)
    return elements, max(1, measure.size // max(1, elements))
