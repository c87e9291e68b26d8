"""A still copy of every saved tensor, on the CPU of the host that it lives on."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.snapshot.plan import Placer, Saved
from tfckpt_hooks.training.snapshot.snapshot import Measure

_STRING_OVERHEAD = 10  # At most this much goes into a string's stored length.


class Shard(NamedTuple):
    number: int
    host: str
    items: list[Saved]
    sources: list[Any]  # For each item, the tensor that stays still while it is written out.
    placer: Placer

    def __str__(self) -> str:
        return f"shard {self.number} on {self.host_name}"

    @property
    def host_name(self) -> str:
        return self.host.partition("/device:")[0] or "the session's master"

    def beside(self, item: Saved) -> Any:
        """Places ops with `item`. T5's TPU config has no soft placement to set things right."""
        if self.placer.is_left_open(item):
            return tf.get_default_graph().colocate_with(item.tensor)
        return tf.device(self.host)


class SnapshotCopies:
    def __init__(self, placer: Placer) -> None:
        self.shards: list[Shard] = []
        self._placer = placer
        self._copies: list[Any] = []
        self._varying: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._fixed: list[list[Measure]] = []

    def add(self, groups: list[list[Saved]], needs_copy: Callable[[Saved], bool]) -> list[Shard]:
        """Makes a shard of each group. What is not copied must not change until it is staged."""
        first = len(self.shards)
        for number, items in enumerate(groups, first):
            shard = Shard(number, self._placer.host_of(items[0]), items, [], self._placer)
            made = [self._add_source(shard, item, needs_copy(item)) for item in items]
            if any(op is not None for op in made):
                with tf.device(shard.host):
                    self._copies.append(tf.group([op for op in made if op is not None]))
            self.shards.append(shard)
            self._fixed.append([_fixed_measure(item) for item in items])
        return self.shards[first:]

    def take(self, session: Any) -> list[list[Measure]]:
        """Returns each shard's tensors' shapes and sizes."""
        _, varying = session.run((self._copies, self._varying))
        measures = [list(shard) for shard in self._fixed]
        for (number, position), (shape, size) in varying.items():
            measures[number][position] = Measure(tuple(map(int, shape)), int(size))
        return measures

    def _add_source(self, shard: Shard, item: Saved, copy: bool) -> Any:
        """Returns the op that makes the copy, if there is one."""
        source = value = item.tensor
        with shard.beside(item) if copy or not item.has_fixed_size else contextlib.nullcontext():
            if copy:
                # Not a resource variable: assigning to one shares the buffer, and leaves the
                # next training step to copy it into fresh, unmapped memory.
                shape = item.tensor.shape if item.has_fixed_size else tf.TensorShape(None)
                source = tf.raw_ops.VariableV2(shape=shape, dtype=item.dtype, name="copy")
                value = tf.raw_ops.Assign(ref=source, value=item.tensor, validate_shape=False)
            if not item.has_fixed_size:
                self._varying[shard.number, len(shard.sources)] = _measure(value, item.dtype)
        shard.sources.append(source)
        return value.op if copy else None


def _fixed_measure(item: Saved) -> Measure:
    return Measure(
        tuple(item.tensor.shape.as_list() if item.has_fixed_size else ()), item.fixed_size
    )


def _measure(value: Any, dtype: Any) -> tuple[Any, Any]:
    if dtype == tf.string:
        size = tf.reduce_sum(tf.cast(tf.strings.length(value), tf.int64) + _STRING_OVERHEAD) + 4
    else:
        size = tf.size(value, out_type=tf.int64) * (0 if dtype == tf.variant else dtype.size)
    return tf.shape(value, out_type=tf.int64), size
