"""A copy of every saved tensor, on the CPU of the host that it lives on."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.plan import Saved

_STRING_OVERHEAD = 10  # At most this much goes into a string's stored length.


class Shard(NamedTuple):
    number: int
    host: str
    items: list[Saved]
    sources: list[Any]  # For each item, the tensor that stays still while it is written out.
    colocated: bool

    def __str__(self) -> str:
        return f"shard {self.number} on {self.host_name}"

    @property
    def host_name(self) -> str:
        return self.host.partition("/device:")[0] or "the session's master"

    def beside(self, item: Saved) -> Any:
        """Places ops with `item`. T5's TPU config has no soft placement to set things right."""
        return tf.colocate_with(item.tensor) if self.colocated else tf.device(self.host)


class Measure(NamedTuple):
    shape: tuple[int, ...]
    size: int


class Snapshot:
    """With `copy` off, the sources are the live tensors, and training must wait for them."""

    def __init__(self, groups: list[list[Saved]], copy: bool, remote: bool) -> None:
        self.shards: list[Shard] = []
        self._varying: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._fixed: list[list[Measure]] = []
        self.pings: dict[str, Any] = {}
        copies = []
        for number, items in enumerate(groups):
            host = items[0].host if remote else "/device:CPU:0"
            shard = Shard(number, host, items, [], colocated=remote and "/job:" not in host)
            assignments = list(self._add_sources(shard, copy))
            with tf.device(host):
                copies.append(tf.group(assignments))
                if host not in self.pings:
                    self.pings[host] = tf.no_op("ping")
            self.shards.append(shard)
            self._fixed.append([_fixed_measure(item) for item in items])
        self._take = tf.group(copies)

    def take(self, session: Any) -> list[list[Measure]]:
        """Returns each shard's tensors' shapes and sizes."""
        _, varying = session.run((self._take, self._varying))
        measures = [list(shard) for shard in self._fixed]
        for (number, position), (shape, size) in varying.items():
            measures[number][position] = Measure(tuple(map(int, shape)), int(size))
        return measures

    def _add_sources(self, shard: Shard, copy: bool) -> Iterator[Any]:
        for position, item in enumerate(shard.items):
            source = value = item.tensor
            with (
                shard.beside(item) if copy or not item.has_fixed_size else contextlib.nullcontext()
            ):
                if copy:
                    # Not a resource variable: assigning to one shares the buffer, and leaves the
                    # next training step to copy it into fresh, unmapped memory.
                    shape = item.tensor.shape if item.has_fixed_size else tf.TensorShape(None)
                    source = tf.raw_ops.VariableV2(shape=shape, dtype=item.dtype, name="copy")
                    value = tf.raw_ops.Assign(ref=source, value=item.tensor, validate_shape=False)
                if not item.has_fixed_size:
                    self._varying[shard.number, position] = _measure(value, item.dtype)
            shard.sources.append(source)
            if copy:
                yield value.op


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
