"""Route "gather": the client fetches the snapshot in bounded pieces, and writes the bundle."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import time
from typing import Any, Iterator, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.publish.draft import Draft
from tfckpt_hooks.training.capture import Capture, Route, SnapshotLost, brief, write_shards
from tfckpt_hooks.training.snapshot import Measure, Shard

# A piece is copied several times on its way out of gRPC, so these two bound the client's memory.
_PIECE_BYTES = 8 * MIB
_HOSTS_AT_ONCE = 4
_FETCH_ATTEMPTS = 3
_SNAPSHOT_GONE = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.FailedPreconditionError,  # The worker has come back without its variables.
)


class _Span(NamedTuple):
    position: int  # Of the tensor in its shard.
    start: int
    length: int


class _Fetcher:
    """One signature for a whole shard: feeds say how much of each tensor is wanted."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        with tf.device(shard.host):
            self._starts = tf.placeholder(tf.int64, [len(shard.items), 1], "starts")
            self._counts = tf.placeholder(tf.int64, [len(shard.items), 1], "counts")
            starts, counts = tf.unstack(self._starts), tf.unstack(self._counts)
            flat = tf.constant([-1], tf.int64)
        by_dtype = collections.defaultdict(list)
        for item, source, start, count in zip(shard.items, shard.sources, starts, counts):
            with shard.beside(item):
                values = tf.raw_ops.Reshape(tensor=source, shape=flat)
                by_dtype[item.dtype.name].append(tf.slice(values, start, count))
        with tf.device(shard.host):
            self._outputs = {dtype: tf.concat(slices, 0) for dtype, slices in by_dtype.items()}

    def pieces(self, capture: Capture) -> Iterator[tuple[int, Any]]:
        """Yields (position, values), at least once for each tensor, in order."""
        for spans in _batches(capture.measures[self._shard.number]):
            fetched = self._fetch(capture, spans)
            for span in spans:
                dtype = self._shard.items[span.position].dtype.name
                yield span.position, fetched[dtype][: span.length]
                fetched[dtype] = fetched[dtype][span.length :]
            capture.note_progress()

    def _fetch(self, capture: Capture, spans: list[_Span]) -> Any:
        starts, counts = np.zeros((2, len(self._shard.items), 1), np.int64)
        for span in spans:
            starts[span.position], counts[span.position] = span.start, span.length
        attempt = 0
        while True:
            attempt += 1
            capture.check()
            try:
                return capture.run(self._outputs, {self._starts: starts, self._counts: counts})
            except tf.errors.OpError as error:
                if isinstance(error, _SNAPSHOT_GONE) or attempt == _FETCH_ATTEMPTS:
                    raise self._failure(capture, error) from error
            time.sleep(attempt)

    def _failure(self, capture: Capture, error: Exception) -> Exception:
        if isinstance(error, (*_SNAPSHOT_GONE, tf.errors.UnavailableError)):
            return SnapshotLost(f"{self._shard} is out of reach ({brief(error)})")
        return CheckpointError(
            f"step {capture.step} cannot be fetched from {self._shard}: {brief(error)}. "
            "Check that host, then restart the job."
        )


class GatherRoute(Route):
    def __init__(self, shards: list[Shard]) -> None:
        opaque = [item.name for s in shards for item in s.items if item.dtype == tf.variant]
        if opaque:
            raise CheckpointError(
                f"{', '.join(opaque)} cannot be fetched from a worker, being of dtype variant (an "
                "iterator's state, say). Take it out of this Saver, and save it with "
                "CheckpointInputPipelineHook or a Saver of its own."
            )
        self._shards = shards
        self._fetchers = [_Fetcher(shard) for shard in shards]

    def fill(self, draft: Draft, capture: Capture) -> None:
        self.gather(draft, capture, self._shards)

    def gather(self, draft: Draft, capture: Capture, shards: list[Shard]) -> None:
        draft.reserve(sum(map(capture.size_of, shards)))
        write_shards(shards, functools.partial(self._write, draft, capture), _HOSTS_AT_ONCE)

    def _write(self, draft: Draft, capture: Capture, shard: Shard) -> None:
        path = draft.shard_path(shard.number)
        with capture.working_on(shard, path), open(path, "wb") as file:
            writer = ShardWriter(file.write)
            pieces = self._fetchers[shard.number].pieces(capture)
            for position, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
                item, shape = shard.items[position], capture.measures[shard.number][position].shape
                spec = TensorSpec(item.name, item.dtype.as_datatype_enum, shape, item.slice_spec)
                if item.dtype == tf.string:
                    writer.add_strings(spec, [value for _, values in group for value in values])
                else:
                    writer.add_numbers(spec, (values.tobytes() for _, values in group))
        draft.add_shard(shard.number, writer.index)


def _batches(measures: list[Measure]) -> Iterator[list[_Span]]:
    """Cuts large tensors up and puts small ones together, into fetches of about a piece each."""
    batch: list[_Span] = []
    room = _PIECE_BYTES
    for position, (shape, size) in enumerate(measures):
        elements = math.prod(shape)
        element_size = max(1, size // max(1, elements))
        start = 0
        while True:
            count = min(elements - start, max(1, room // element_size))
            batch.append(_Span(position, start, count))
            start += count
            room -= count * element_size
            if room < element_size:
                yield batch
                batch, room = [], _PIECE_BYTES
            if start == elements:
                break
    if batch:
        yield batch
