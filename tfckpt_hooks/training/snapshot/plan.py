"""What a Saver saves, its segments, and the still copy of each tensor on its own host's CPU."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.policy.thresholds import DEFAULT, Thresholds
from tfckpt_hooks.training.patches.graph_edits import needed_by
from tfckpt_hooks.training.patches.masters import may_change_shape, variable_read_by
from tfckpt_hooks.training.patches.quick_ops import add_op
from tfckpt_hooks.training.snapshot.snapshot import Measure

_STAGED_SEGMENTS = 8  # Each may cost a request, to join its parts.
_STRING_OVERHEAD = 10  # At most this much goes into a string's stored length.
_SIGNED = {tf.uint32: tf.int32, tf.uint64: tf.int64}  # TensorFlow 2.2 cannot Assign the unsigned.


class Saved(NamedTuple):
    name: str
    slice_spec: str
    tensor: Any
    shard: int  # The data file that the Saver puts it in.
    is_resizable: bool = False  # Its variable may outgrow the shape that the graph declares.

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype.base_dtype

    @property
    def has_fixed_size(self) -> bool:
        is_known = self.tensor.shape.is_fully_defined() and not self.is_resizable
        return is_known and self.dtype not in (tf.string, tf.variant)

    @property
    def fixed_size(self) -> int:
        """Its bytes, or 0 if they are known only once there are values."""
        return int(self.tensor.shape.num_elements() * self.dtype.size) if self.has_fixed_size else 0


class Placer(NamedTuple):
    """Says which host works on a tensor."""

    remote: bool
    master_task: str | None = None  # Such as "/job:worker/task:0", if the session's config tells.
    thresholds: Thresholds = DEFAULT

    def is_left_open(self, item: Saved) -> bool:
        """Tells whether TensorFlow chooses the tensor's task, which is then the master's."""
        return self.remote and "/job:" not in item.tensor.device

    def host_of(self, item: Saved) -> str:
        """Returns its host's CPU. The master has one name, so its connections count once."""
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

    def segments(self, saved: list[Saved], route: str) -> dict[SegmentId, list[Saved]]:
        """Cuts each shard by host, and then by size, so that one uploads as the next is written."""
        total = sum(item.fixed_size for item in saved)
        staged_bytes = max(self.thresholds.least_staged_segment, total / _STAGED_SEGMENTS)
        size = self.thresholds.direct_segment if route == "direct" else staged_bytes
        shards: dict[int, dict[str, list[Saved]]] = collections.defaultdict(dict)
        for item in saved:
            shards[item.shard].setdefault(self.host_of(item), []).append(item)
        return {
            SegmentId(shard, position): items
            for shard, hosts in sorted(shards.items())
            for position, items in enumerate(s for own in hosts.values() for s in _split(own, size))
        }


def saved_tensors(saver: Any) -> list[Saved]:
    """Lists what the Saver's SaveV2 ops write, in their order. Each op makes one shard."""
    if not saver.saver_def or saver.saver_def.version != tf.train.SaverDef.V2:
        raise CheckpointError(
            "The Saver is empty or writes the V1 format. Give it variables, and write_version V2."
        )
    graph = tf.get_default_graph()
    needed = needed_by([graph.get_tensor_by_name(saver.saver_def.save_tensor_name).op])
    saves = [op for op in needed if op.type == "SaveV2"]
    if not saves:
        raise CheckpointError("The Saver does not save through SaveV2. Use the default builder.")
    saved: list[Saved] = []
    for shard, op in enumerate(sorted(saves, key=_shard_number)):
        _, names, slice_specs, *tensors = op.inputs
        for name, spec, tensor in zip(_strings(names), _strings(slice_specs), tensors):
            is_resizable = not spec and may_change_shape(variable_read_by(tensor))
            saved.append(Saved(name, spec, tensor, shard, is_resizable))
    return saved


def _shard_number(save: Any) -> int:
    prefix = save.inputs[0].op
    return int(tf.get_static_value(prefix.inputs[1])) if prefix.type == "ShardedFilename" else 0


def _split(saved: list[Saved], target: float) -> list[list[Saved]]:
    segments: list[list[Saved]] = [[]]
    size = 0
    for item in saved:
        # A scalar that comes after a full segment is not worth one of its own.
        if size >= target and item.fixed_size > 8:
            segments.append([])
            size = 0
        segments[-1].append(item)
        size += item.fixed_size
    return segments


def _strings(tensor: Any) -> list[str]:
    return [value.decode() for value in tf.get_static_value(tensor)]


class Segment(NamedTuple):
    """Tensors of one shard and one host, which are written out together."""

    number: int  # Among all of the snapshot's.
    id: SegmentId
    host: str
    items: list[Saved]
    sources: list[Any]  # For each item, the tensor that stays still while it is written out.
    placer: Placer

    def __str__(self) -> str:
        return f"shard {self.id} on {self.host_name}"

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
        self.segments: list[Segment] = []
        self._placer = placer
        self._copies: list[Any] = []
        self._varying: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._fixed: list[list[Measure]] = []

    def add(
        self, groups: dict[SegmentId, list[Saved]], needs_copy: Callable[[Saved], bool]
    ) -> list[Segment]:
        """Makes a segment of each group. What is not copied must not change until it is staged."""
        first = len(self.segments)
        for number, (id, items) in enumerate(groups.items(), first):
            segment = Segment(number, id, self._placer.host_of(items[0]), items, [], self._placer)
            made = [self._add_source(segment, item, needs_copy(item)) for item in items]
            if any(op is not None for op in made):
                with tf.device(segment.host):
                    self._copies.append(tf.group([op for op in made if op is not None]))
            self.segments.append(segment)
            self._fixed.append([_fixed_measure(item) for item in items])
        return self.segments[first:]

    def take(self, session: Any) -> list[list[Measure]]:
        """Returns each segment's tensors' shapes and sizes."""
        _, varying = session.run((self._copies, self._varying))
        measures = [list(segment) for segment in self._fixed]
        for (number, position), (shape, size) in varying.items():
            measures[number][position] = Measure(tuple(map(int, shape)), int(size))
        return measures

    def _add_source(self, segment: Segment, item: Saved, copy: bool) -> Any:
        """Returns the op that makes the copy, if there is one."""
        source = value = item.tensor
        copy = copy or item.is_resizable  # TensorFlow would give the declared shape for its own.
        with segment.beside(item) if copy or not item.has_fixed_size else contextlib.nullcontext():
            if copy:
                source, value = _copy_of(item)
            if not item.has_fixed_size:
                with tf.control_dependencies([value] if copy else []):
                    measures = _measure(tf.identity(source), item.dtype)
                self._varying[segment.number, len(segment.sources)] = measures
        segment.sources.append(source)
        return value.op if copy else None


def _copy_of(item: Saved) -> tuple[Any, Any]:
    """Returns a copy of the tensor, and the assignment that fills it."""
    signed = _SIGNED.get(item.dtype)
    value = tf.bitcast(item.tensor, signed) if signed else item.tensor
    # Not a resource variable: assigning to one shares the buffer, and leaves the
    # next training step to copy it into fresh, unmapped memory.
    shape = tuple(item.tensor.shape.as_list()) if item.has_fixed_size else None
    copy = add_op("VariableV2", shape=shape, dtype=signed or item.dtype)
    # So a variable that is resized out of our sight, as in a function, is an error and no bad save.
    assigned = add_op("Assign", copy, value, validate_shape=item.has_fixed_size)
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
