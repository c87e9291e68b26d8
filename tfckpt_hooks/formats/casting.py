"""Transposes and casts stored floating-point numbers, with NumPy."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

# NumPy has no bfloat16, which is the upper half of a float32.
_STORED = {"bfloat16": "<u2", "float16": "<f2", "float32": "<f4", "float64": "<f8"}
_BLOCK = 2**18  # Numbers.
_TILE, _PADDING = 256, 32  # Rows and columns.


def convert(data: memoryview, source: str, target: str, transpose_rows: int = 0) -> Iterator[bytes]:
    """Yields the numbers as `target`, in blocks. Raises OverflowError if one does not fit.

    With `transpose_rows`, they are a matrix of that many rows, which is transposed.
    """
    numbers = np.frombuffer(data, _STORED[source])
    blocks = (numbers[at : at + _BLOCK] for at in range(0, len(numbers), _BLOCK))
    for block in _transposed(numbers.reshape(transpose_rows, -1)) if transpose_rows else blocks:
        yield (block if source == target else _cast(block, source, target)).tobytes()


def _transposed(matrix: Any) -> Iterator[Any]:
    """Yields the transposed matrix in blocks.

    It goes through a padded tile, since rows a power of two apart compete for the same cache.
    """
    step = max(_PADDING, _BLOCK // max(_TILE, len(matrix)))
    padded = np.empty((_TILE, step + _PADDING), matrix.dtype)
    for start in range(0, matrix.shape[1], step):
        columns = matrix[:, start : start + step]
        block = np.empty(columns.shape[::-1], matrix.dtype)
        for at in range(0, len(matrix), _TILE):
            rows = columns[at : at + _TILE]
            tile = padded[: len(rows), : len(block)]
            tile[:] = rows
            block[:, at : at + _TILE] = tile.T
        yield block


def _cast(block: Any, source: str, target: str) -> Any:
    """Casts a block of numbers. Each goes to the nearest, and a tie to the even one."""
    values = _values(block, source)
    with np.errstate(all="ignore"):
        result = _to_bfloat16(values) if target == "bfloat16" else values.astype(_STORED[target])
        overflowed = np.isinf(_values(result, target)) & np.isfinite(values)
    if overflowed.any():
        raise OverflowError(f"{values[overflowed][0]:g}")
    return result


def _values(block: Any, dtype: str) -> Any:
    return (block.astype("<u4") << 16).view("<f4") if dtype == "bfloat16" else block


def _to_bfloat16(values: Any) -> Any:
    single = values.astype("<f4")
    bits = single.view("<u4")
    if values.itemsize > single.itemsize:
        # To round twice could turn a near tie into a tie. So the first step rounds to odd.
        bits = (bits - (abs(single) > abs(values))) | (single != values)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), bits >> 16 | 0x40, rounded).astype("<u2")
