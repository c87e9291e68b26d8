"""The ops with which a host takes tensors from the client, piece by piece, in one signature.

A feed cannot hold a large checkpoint, and a signature for each variable would cost a graph pass.
So the client fills buffers on the host in place, and those then become the variables' memory. They
live in a staging map, where a number finds one, so a call's cost does not grow with the model.
"""

from __future__ import annotations

import collections
import functools
import math
import uuid
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.training.patches.quick_ops import add_op

_ROW = 1024  # The unit of a write.
_LARGE = 16 * MIB  # Smaller tensors share a buffer, and are copied out of it.
_SHARED = 64 * MIB  # Enough that glibc gives it back when it is freed.
_ALLOCATE = -1


class Form(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)

    @property
    def rows(self) -> int:
        return math.ceil(self.size / _ROW)


class _Place(NamedTuple):
    host: int
    buffer: int
    row: int


class Buffers:
    """Adds and fills every host's buffers. A `ticket` keeps one restore's writes from another's."""

    def __init__(self) -> None:
        self._order = tf.placeholder(tf.int64, [None], "order")  # The host, a key, then rows.
        self._data = tf.placeholder(tf.uint8, [None, _ROW], "data")
        self._targets: list[Any] = []
        self._places: dict[int, _Place] = {}
        self._hosts = 0
        self.clear_ops: list[Any] = []

    def add_host(self, forms: dict[int, Form], ticket: Any) -> dict[int, Any]:
        """Adds the current device's buffers. Returns each tensor by number, for `ticket`."""
        host, self._hosts = self._hosts, self._hosts + 1
        store = {"dtypes": [tf.uint8], "shared_name": f"tfckpt_{uuid.uuid4().hex}"}
        first = tf.constant([0])
        # Where the feeds arrive, or the data would be sent to every host.
        with tf.device(None), tf.device("/device:CPU:0"):
            addressed = self._order[0]
            mine = tf.equal(addressed, host)
            order, data = (_when(mine, feed) for feed in (self._order, self._data))
            allocating = _when(tf.equal(addressed, _ALLOCATE), self._order)
        first_key = allocating[1]
        with tf.control_dependencies([first_key]):
            cleared = tf.raw_ops.MapClear(**store)
        beside = tf.get_default_graph().colocate_with  # The device may leave the task open.
        with beside(cleared):
            self.clear_ops.append(tf.raw_ops.MapClear(**store))
            (buffer,) = tf.raw_ops.MapPeek(key=order[1], indices=first, **store)
            write = tf.raw_ops.InplaceUpdate(x=buffer, i=tf.cast(order[2:], tf.int32), v=data)
            self._targets.append(write.op)
            values: dict[int, Any] = {}
            copied: list[Any] = []
            packed, sizes = _pack(forms), functools.lru_cache(None)(_sizes)
            numbers = _sizes(*range(len(packed)))
            new_keys, keys = (tf.unstack(k + numbers, len(packed)) for k in (first_key, ticket))
            for number, members in enumerate(packed):
                rows = 0
                for member, form in members.items():
                    self._places[member] = _Place(host, number, rows)
                    rows += form.rows
                with tf.control_dependencies([cleared]):
                    empty = tf.raw_ops.Empty(
                        shape=sizes(rows, _ROW, dtype=tf.int32), dtype=tf.uint8
                    )
                key = new_keys[number]
                stage = tf.raw_ops.MapStage(key=key, indices=first, values=[empty], **store)
                self._targets.append(stage)
                with tf.control_dependencies(copied):  # So only one buffer is ever held twice.
                    (full,) = tf.raw_ops.MapUnstage(key=keys[number], indices=first, **store)
                copied = _unpack(full, list(members.values()), sizes)
                values.update(zip(members, copied))
        return values

    def allocate(self, session: Any, ticket: int) -> None:
        self._call(session, [_ALLOCATE, ticket], np.zeros(0, np.uint8))

    def write(
        self, session: Any, ticket: int, pieces: Sequence[tuple[int, int, memoryview]]
    ) -> None:
        """Writes pieces: each is a tensor's number, an offset in it of whole rows, and bytes."""
        by_buffer = collections.defaultdict(list)
        for number, at, data in pieces:
            place = self._places[number]
            by_buffer[place.host, ticket + place.buffer].append((place.row + at // _ROW, data))
        for address, runs in by_buffer.items():
            rows, chunks = [np.array(address)], []
            for row, data in runs:
                rows.append(np.arange(row, row + math.ceil(len(data) / _ROW)))
                chunks += [data, memoryview(bytes(-len(data) % _ROW))]
            joined = chunks[0] if not any(chunks[1:]) else b"".join(chunks)
            self._call(session, np.concatenate(rows), np.frombuffer(joined, np.uint8))

    def _call(self, session: Any, order: Any, data: Any) -> None:
        session.run(self._targets, {self._order: order, self._data: data.reshape(-1, _ROW)})


def _when(condition: Any, tensor: Any) -> Any:
    return tf.raw_ops.Switch(data=tensor, pred=condition)[1]


def _pack(forms: dict[int, Form]) -> list[dict[int, Form]]:
    alone = [{number: form} for number, form in forms.items() if form.size >= _LARGE]
    shared: list[dict[int, Form]] = []
    size = _SHARED
    for number, form in forms.items():
        if form.size < _LARGE:
            if size >= _SHARED:
                shared.append({})
                size = 0
            shared[-1][number] = form
            size += form.size
    return alone + shared


def _sizes(*numbers: int, dtype: Any = tf.int64) -> Any:
    with tf.control_dependencies(None):  # So that any run may use it.
        return tf.constant(numbers, dtype)


def _unpack(buffer: Any, forms: list[Form], sizes: Callable[..., Any]) -> list[Any]:
    lengths = [size for form in forms for size in (form.size, -form.size % _ROW)]
    cuts, values = [buffer], []
    if len(forms) > 1 or lengths[1]:
        cuts = tf.split(tf.reshape(buffer, sizes(-1)), sizes(*lengths), num=len(lengths))
    for form, raw in zip(forms, cuts[::2]):
        if len(forms) > 1:  # Or one frozen variable would keep the whole buffer in memory.
            raw = add_op("DeepCopy", raw)
        width = [form.dtype.size] if form.dtype.size > 1 else []
        raw = add_op("Reshape", raw, sizes(*form.shape, *width))
        is_bool = form.dtype == tf.bool
        values.append(tf.cast(raw, tf.bool) if is_bool else add_op("Bitcast", raw, type=form.dtype))
    return values
