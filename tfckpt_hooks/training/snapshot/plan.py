"""What a Saver saves, its shards, and the still copy of each tensor on its own host's CPU."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.training.patches.quick_ops import add_op
from tfckpt_hooks.training.snapshot.snapshot import Measure

_MIN_STAGED_SHARD_BYTES = 32 * MIB
_STAGED_SHARDS = 8  # Each costs a request in the commit.
_DIRECT_SHARD_BYTES = GIB  # What a host writes between two signs of progress.
_STRING_OVERHEAD = 10  # At most this much goes into a string's stored length.
_SIGNED = {tf.uint32: tf.int32, tf.uint64: tf.int64}  # TensorFlow 2.2 cannot Assign the unsigned.


class Saved(NamedTuple):
    name: str
    slice_spec: str
    tensor: Any

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype.base_dtype

    @property
    def has_fixed_size(self) -> bool:
        return self.tensor.shape.is_fully_defined() and self.dtype not in (tf.string, tf.variant)

    @property
    def fixed_size(self) -> int:
        """0 if it is known only once there are values."""
        return int(self.tensor.shape.num_elements() * self.dtype.size) if self.has_fixed_size else 0


class Placer(NamedTuple):
    """Says which host works on a tensor."""

    remote: bool
    master_task: str | None = None  # Such as "/job:worker/task:0", if the session's config tells.

    def is_left_open(self, item: Saved) -> bool:
        """Whether it is for TensorFlow to choose the tensor's task, and that is the master's."""
        return self.remote and "/job:" not in item.tensor.device

    def host_of(self, item: Saved) -> str:
        """A CPU. The master has one name, so that its connections are counted once."""
        task = self.master_task if self.is_left_open(item) else item.tensor.device
        device = tf.DeviceSpec.from_string((task or "") if self.remote else "")
        if device.job and not device.replica:
            device = device.replace(replica=None, task=device.task or 0)
        return str(device.replace(device_type="CPU", device_index=0).to_string())

    def host_sizes(self, saved: list[Saved]) -> list[int]:
        sizes: collections.Counter[str] = collections.Counter()
        for item in saved:
            sizes[self.host_of(item)] += item.fixed_size
        return list(sizes.values())

    def shards(self, saved: list[Saved], route: str) -> list[list[Saved]]:
        """Staged shards are small, so that the first is uploading while the next is written."""
        total = sum(item.fixed_size for item in saved)
        staged_bytes = max(_MIN_STAGED_SHARD_BYTES, total / _STAGED_SHARDS)
        size = _DIRECT_SHARD_BYTES if route == "direct" else staged_bytes
        hosts = collections.defaultdict(list)
        for item in saved:
            hosts[self.host_of(item)].append(item)
        in_order = (hosts[host] for host in sorted(hosts, key=lambda host: (len(host), host)))
        return [shard for items in in_order for shard in _split(items, size)]


def saved_tensors(saver: Any) -> list[Saved]:
    """Reads them off the Saver's own SaveV2 ops, so that every kind of saveable is covered."""
    if not saver.saver_def or saver.saver_def.version != tf.train.SaverDef.V2:
        raise CheckpointError(
            "The Saver is empty or writes the V1 format. Give it variables, and write_version V2."
        )
    graph = tf.get_default_graph()
    saved: list[Saved] = []
    unvisited, seen = [graph.get_tensor_by_name(saver.saver_def.save_tensor_name).op], set()
    while unvisited:
        op = unvisited.pop()
        if op in seen:
            continue
        seen.add(op)
        if op.type == "SaveV2":
            _, names, slice_specs, *tensors = op.inputs
            saved += map(Saved, _strings(names), _strings(slice_specs), tensors)
        else:
            unvisited += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    if not saved:
        raise CheckpointError("The Saver does not save through SaveV2. Use the default builder.")
    return sorted(saved, key=lambda item: (item.name, item.slice_spec))


def _split(saved: list[Saved], target: float) -> list[list[Saved]]:
    shards: list[list[Saved]] = [[]]
    size = 0
    for item in saved:
        # A scalar that comes after a full shard is not worth one of its own.
        if size >= target and item.fixed_size > 8:
            shards.append([])
            size = 0
        shards[-1].append(item)
        size += item.fixed_size
    return shards


def _strings(tensor: Any) -> list[str]:
    return [value.decode() for value in tf.get_static_value(tensor)]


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
                source, value = _copy_of(item)
            if not item.has_fixed_size:
                self._varying[shard.number, len(shard.sources)] = _measure(value, item.dtype)
        shard.sources.append(source)
        return value.op if copy else None


def _copy_of(item: Saved) -> tuple[Any, Any]:
    """The copy, and the assignment that makes it."""
    signed = _SIGNED.get(item.dtype)
    value = tf.bitcast(item.tensor, signed) if signed else item.tensor
    # Not a resource variable: assigning to one shares the buffer, and leaves the
    # next training step to copy it into fresh, unmapped memory.
    shape = tuple(item.tensor.shape.as_list()) if item.has_fixed_size else None
    copy = add_op("VariableV2", shape=shape, dtype=signed or item.dtype)
    assigned = add_op("Assign", copy, value, validate_shape=False)
    return tf.bitcast(copy, item.dtype) if signed else copy, assigned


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
