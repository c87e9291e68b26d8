"""The header of a .safetensors file. The tensors' bytes follow it as TensorFlow stores them."""

from __future__ import annotations

import json
import math
import struct
from typing import Sequence

from tfckpt_hooks.formats.tensors import Tensor

_METADATA = "__metadata__"
_DTYPES = {  # With the bytes of an element.
    **{
        f"{kind}{bits}": (f"{kind[0].upper()}{bits}", bits // 8)
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "bool": ("BOOL", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
}


def objection_to(tensor: Tensor) -> str | None:
    """Why the format cannot hold it."""
    if tensor.dtype not in _DTYPES:
        return f"is of dtype {tensor.dtype}"
    if tensor.name == _METADATA or tensor.name.encode() != tensor.key:
        return "has a name that is reserved, or is not UTF-8"
    if tensor.size != math.prod(tensor.shape) * _DTYPES[tensor.dtype][1]:
        return "has a size that does not fit its shape"
    return None


def lay_out(tensors: Sequence[Tensor]) -> tuple[bytes, list[tuple[Tensor, int]]]:
    """The header, and each tensor's offset in the file. The widest go first, to be aligned."""
    fields, placed, at = {}, [], 0
    for tensor in sorted(tensors, key=lambda tensor: -_DTYPES[tensor.dtype][1]):
        dtype, span = _DTYPES[tensor.dtype][0], [at, at + tensor.size]
        fields[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        placed.append((tensor, at))
        at += tensor.size
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, [(tensor, len(header) + offset) for tensor, offset in placed]
