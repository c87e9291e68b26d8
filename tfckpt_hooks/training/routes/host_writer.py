"""The ops with which a host writes a segment to the bucket, in pieces, over several connections.

A SaveV2 holds one of the host's inter-op threads for as long as the bucket takes, in an outage for
minutes, and training needs those threads. So the writes run inside a tf.data pipeline, which brings
threads of its own. Each piece is a bundle, and their data files end to end are the segment's.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import Entry, Index
from tfckpt_hooks.policy.pieces import Span, cut_into_pieces
from tfckpt_hooks.training.routes.base import Refused
from tfckpt_hooks.training.snapshot.plan import Segment
from tfckpt_hooks.training.snapshot.snapshot import Snapshot, SnapshotLost
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.tf_errors import brief, is_from_bucket, session_is_gone

_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnimplementedError,
)


class HostWriter:
    def __init__(self, segment: Segment, connections: int, board: Switchboard) -> None:
        self._segment = segment
        # Strings, and whatever has no fixed shape, count as one element: they are never cut.
        self._whole = [
            (item.fixed_size // item.dtype.size, item.dtype.size) if item.has_fixed_size else (1, 0)
            for item in segment.items
        ]
        self.pieces = cut_into_pieces(self._whole, connections, segment.placer.thresholds)
        self._line = board.add_line(segment.host)
        with tf.device(segment.host):  # A function cannot take a variable by reference.
            self._sources = [
                tf.identity(source) if source.dtype != source.dtype.base_dtype else source
                for source in segment.sources
            ]
        write = tf.wrap_function(
            self._write_piece, [tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.string)]
        )
        each = {"output_types": [tf.int64], "output_shapes": [[]]}
        together = {"output_types": [tf.int64], "output_shapes": [[None]]}
        with tf.device(segment.host):
            numbers = self._line.numbers
            jobs = tf.data.Dataset.from_tensor_slices((numbers[1:], self._line.texts))
            writes = tf.raw_ops.ParallelMapDataset(
                input_dataset=tf.data.experimental.to_variant(jobs),
                other_arguments=write.captured_inputs,
                num_parallel_calls=tf.cast(numbers[0], tf.int32),
                f=write,
                sloppy=True,  # Or a connection would wait for every earlier piece.
                **each,
            )
            writes = tf.raw_ops.BatchDataset(
                input_dataset=writes, batch_size=len(self.pieces), **together
            )
            writes = tf.raw_ops.PrivateThreadPoolDataset(
                input_dataset=writes, num_threads=numbers[0], **together
            )
            (done,) = tf.raw_ops.DatasetToSingleElement(dataset=writes, **together)
        self._line.add_target(done.op)

    def size_of(self, piece: int) -> int:
        """Returns a piece's bytes, not counting strings."""
        return sum(span.length * self._whole[span.position][1] for span in self.pieces[piece])

    def write(
        self, snapshot: Snapshot, prefixes: Mapping[int, str], connections: int, tried_enough: bool
    ) -> None:
        """Has the host write each of these pieces under its prefix."""
        numbers = [min(connections, len(prefixes)), *prefixes]
        try:
            self._line.call(snapshot, numbers, [*prefixes.values()])
        except tf.errors.OpError as error:
            segment = self._segment
            if session_is_gone(error, tried_enough):
                raise SnapshotLost(f"{segment} is out of reach ({brief(error)})") from error
            if isinstance(error, _REFUSALS) and tried_enough:
                raise Refused(f"{segment} may not write to the bucket ({brief(error)})") from error
            status = 503 if is_from_bucket(error) else None
            raise TransientError(
                f"step {snapshot.step}: {segment}: {brief(error)}", status
            ) from error

    def join_indexes(self, snapshot: Snapshot, pieces: Sequence[Index]) -> Index:
        """Returns the index of the pieces' data files laid end to end."""
        stored: list[list[Entry]] = [[] for _ in self._segment.items]
        for spans, index in zip(self.pieces, pieces):
            for span in spans:
                stored[span.position].append(index.entries[_key(span).encode()])
        writer = ShardWriter(lambda data: None)
        measures = snapshot.measures[self._segment.number]
        for item, (shape, _), entries in zip(self._segment.items, measures, stored):
            writer.add_stored(
                TensorSpec(item.name, item.dtype.as_datatype_enum, shape, item.slice_spec),
                sum(entry.size for entry in entries),
                crc.concatenate((entry.crc, entry.size) for entry in entries),
            )
        return writer.index

    def _write_piece(self, chosen: Any, prefix: Any) -> Any:
        ends = []
        for number, spans in enumerate(self.pieces):
            _, own_prefix = tf.raw_ops.Switch(data=prefix, pred=tf.equal(chosen, number))
            turn = tf.identity(own_prefix)
            save = tf.raw_ops.SaveV2(
                prefix=own_prefix,
                tensor_names=[_key(span) for span in spans],
                shape_and_slices=[""] * len(spans),
                tensors=[self._values(span, turn) for span in spans],
            )
            with tf.control_dependencies([save]):
                ends.append(tf.identity(chosen))
        return tf.raw_ops.Merge(inputs=ends)[0]

    def _values(self, span: Span, turn: Any) -> Any:
        source = self._sources[span.position]
        if span.length == self._whole[span.position][0]:
            return source
        with tf.control_dependencies([turn]):
            return tf.slice(tf.reshape(source, [-1]), [span.start], [span.length])


def _key(span: Span) -> str:
    return str(span.position)
