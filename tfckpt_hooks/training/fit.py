"""Compares what a graph restores with what a checkpoint holds."""

from __future__ import annotations

from typing import Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import RetriesExhausted, StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import parse_slice_spec
from tfckpt_hooks.formats.tensors import Tensor, list_tensors
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches.restore_ops import Read, assigned_shape

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # With it, the Saver matches variables by object.
_MOST_LISTED = 50


def require_fit(connection: Connection, path: str, reads: Sequence[Read]) -> None:
    """Raises the type of error that the restore would, and names every difference in it."""
    stored = _tensors_in(connection, path)
    if not stored or _OBJECT_GRAPH in stored:
        return
    missing = sorted({read.name for read in reads} - set(stored))
    found = (read for read in reads if read.name in stored)
    changed = sorted({text for read in found for text in _differences(read, stored[read.name])})
    if missing or changed:
        lines = [f"Key {name} not found in checkpoint" for name in missing] + changed
        error = tf.errors.NotFoundError if missing else tf.errors.InvalidArgumentError
        raise error(
            None,
            None,
            f"The model does not fit {path}: {some_of(lines, _MOST_LISTED)}. Train the model that "
            "saved it, or use another model_dir and warm start from this one.",
        )


def _tensors_in(connection: Connection, path: str) -> dict[str, Tensor]:
    """Returns none if we cannot read the index, which leaves the judgement to TensorFlow."""
    folder, prefix = names.split_path(path)
    try:
        with connection.patient_store(folder) as store:
            info = store.stat(f"{prefix}.{names.INDEX}")
            tensors = list_tensors(RunReader(store).read_index(info)) if info else []
    except RetriesExhausted:
        raise
    except (FormatError, StoreError):
        return {}
    return {tensor.name: tensor for tensor in tensors}


def _differences(read: Read, tensor: Tensor) -> list[str]:
    dtype, stored_dtype = read.tensor.dtype.base_dtype, tf.as_dtype(tensor.entry.dtype)
    shape = parse_slice_spec(read.slice_spec)[0] if read.slice_spec else assigned_shape(read)
    pairs = [(dtype.name, stored_dtype.name), (shape, tensor.shape)]
    return [
        f"{read.name} is {wanted} in the model but {stored} in the checkpoint"
        for wanted, stored in pairs
        if wanted not in (None, stored)
    ]
