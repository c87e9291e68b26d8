"""Finds the trained weights that are not finite, on their own hosts.

It reads the snapshot, through the switchboard, so it costs neither a pause nor a graph pass.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches.masters import variable_read_by
from tfckpt_hooks.training.patches.quick_ops import add_op
from tfckpt_hooks.training.snapshot.plan import Saved, Segment
from tfckpt_hooks.training.snapshot.snapshot import Snapshot
from tfckpt_hooks.training.snapshot.switchboard import Line, Switchboard, call_patiently


class _Weight(NamedTuple):
    segment: Segment
    item: Saved
    source: Any


class FiniteCheck:
    """Finds weights that are not finite, by the sum of each.

    Where a sum may only have overflowed, the sum of the weight times zero decides. Only trainable
    variables count, since trackers and masks may be infinite by design.
    """

    def __init__(self, segments: list[Segment], board: Switchboard) -> None:
        trainable = {variable.name.partition(":")[0] for variable in tf.trainable_variables()}
        self._weights: dict[tuple[int, Any], list[_Weight]] = collections.defaultdict(list)
        for segment in segments:
            for item, source in zip(segment.items, segment.sources):
                if item.dtype.is_floating and variable_read_by(item.tensor).name in trainable:
                    self._weights[segment.number, item.dtype].append(_Weight(segment, item, source))
        if self._weights:
            self._quick = self._add_line(board, times_zero=False)
            self._exact = self._add_line(board, times_zero=True)

    def find(self, snapshot: Snapshot, exempt: frozenset[str]) -> frozenset[str]:
        if not self._weights or self._call(self._quick, snapshot) <= exempt:
            return frozenset()
        return self._call(self._exact, snapshot) - exempt

    def _call(self, line: Line, snapshot: Snapshot) -> frozenset[str]:
        (sums,) = call_patiently(line, snapshot, (), "a host")
        names = (weight.item.name for alike in self._weights.values() for weight in alike)
        return frozenset(name for name, good in zip(names, np.isfinite(sums)) if not good)

    def _add_line(self, board: Switchboard, times_zero: bool) -> Line:
        line = board.add_line("/device:CPU:0")
        sums = [_add_sums(alike, line, times_zero) for alike in self._weights.values()]
        with tf.device("/device:CPU:0"):
            line.add_output(tf.concat(sums, 0))
        return line


def _add_sums(weights: list[_Weight], line: Line, times_zero: bool) -> Any:
    """Returns a vector with the sum of each. They are of one segment, and have one dtype."""
    host, sums = weights[0].segment.host, []
    with tf.device(host), tf.control_dependencies([line.numbers]):
        # A call has no numbers. The optimiser would drop a constant's product.
        zero = tf.cast(tf.size(line.numbers), weights[0].item.dtype)
        ranks = {weight.source.shape.rank for weight in weights} - {None}
        axes = {rank: tf.constant(np.arange(rank), tf.int32) for rank in sorted(ranks)}
    for segment, item, source in weights:
        with segment.beside(item):
            rank = source.shape.rank
            if rank is None:
                with tf.control_dependencies([line.numbers]):
                    every_axis = tf.range(tf.rank(source))
            else:
                every_axis = axes[rank]
            values = add_op("Mul", source, zero) if times_zero else source
            sums.append(add_op("Sum", values, every_axis))
    with tf.device(host):
        return tf.cast(add_op("Pack", sums), tf.float32)
