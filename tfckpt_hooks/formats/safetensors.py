"""The header of a .safetensors file. The tensors' bytes follow it as TensorFlow stores them."""

from __future__ import annotations

import json
import struct
from typing import Sequence

from tfckpt_hooks.formats.dtypes import DTYPES
from tfckpt_hooks.formats.tensors import Tensor

_METADATA = "__metadata__"
_NAMES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
}


def objection_to(tensor: Tensor) -> str | None:
    """Says why the format cannot hold the tensor, if it cannot."""
    if tensor.dtype not in _NAMES:
        return f"is of dtype {tensor.dtype}"
    if tensor.name == _METADATA or tensor.name.encode() != tensor.key:
        return "has a name that is reserved, or is not UTF-8"
    if not tensor.is_joinable:
        return "has slices that do not make up the whole"
    return None


def lay_out(tensors: Sequence[Tensor], **metadata: str) -> tuple[bytes, list[tuple[Tensor, int]]]:
    """Returns the header and each tensor's offset. The widest go first, to be aligned."""
    fields: dict[str, object] = {_METADATA: metadata} if metadata else {}
    placed, at = [], 0
    for tensor in sorted(tensors, key=lambda tensor: -(DTYPES[tensor.entry.dtype].width or 0)):
        dtype, span = _NAMES[tensor.dtype], [at, at + tensor.size]
        fields[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        placed.append((tensor, at))
        at += tensor.size
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, [(tensor, len(header) + offset) for tensor, offset in placed]
