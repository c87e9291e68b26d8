"""Where in a stored checkpoint the tensors are that a graph reads."""

from __future__ import annotations

import shlex
from typing import NamedTuple, Sequence

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.tensors import find_extents, list_tensors
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.operations.tensors import range_of
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.training.patches.restore_ops import Read
from tfckpt_hooks.training.restoring.buffers import Form
from tfckpt_hooks.transfer.scan import ByteRange


class Stored(NamedTuple):
    form: Form
    byte_range: ByteRange  # Its `number` is the read's.
    is_plain: bool  # Numbers, stored as they are in memory.


def damage_remedy(path: str) -> str:
    folder = shlex.quote(names.split_path(path)[0].rstrip("/"))
    return f"To find a checkpoint that is whole: tfckpt verify {folder} --deep"


def locate(reader: RunReader, checkpoint: Checkpoint, reads: Sequence[Read]) -> list[Stored]:
    """Finds each read's bytes. Raises FormatError where TensorFlow must give its own error."""
    if checkpoint.index_file is None or any(info.gzipped for info in checkpoint.files.values()):
        raise FormatError("it has no index, or is compressed")
    index = reader.read_index(checkpoint.index_file)
    tensors, found = {tensor.name: tensor for tensor in list_tensors(index)}, []
    for number, (name, slice_spec, output) in enumerate(reads):
        tensor, dtype = tensors.get(name), output.dtype.base_dtype
        if tensor is None or tensor.entry.dtype != dtype.as_datatype_enum:
            raise FormatError(f"it has no {dtype.name} tensor {name}")
        extents = find_extents(tensor, slice_spec)
        if extents is None:
            raise FormatError(f"{name} has another shape")
        part = next((part for part in tensor.parts if part.extents == extents), tensor.parts[0])
        entry, form = part.entry, Form(dtype, tuple(length for _, length in extents))
        is_number = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
        is_plain = is_number and "float8" not in dtype.name and entry.size == form.size
        byte_range = range_of(checkpoint, index, part)
        if part.extents != extents:  # It is partitioned anew, which its host does as it reads.
            is_plain, byte_range = False, byte_range._replace(size=form.size)
        found.append(Stored(form, byte_range._replace(number=number), is_plain))
    return found
