"""Finds NaN and infinity in stored numbers, without NumPy."""

from __future__ import annotations

# By dtype: a number's bytes, then the exponent's bits in its last byte and in the one before.
_LAYOUTS = {
    "float16": (2, 0x7C, 0x00),
    "bfloat16": (2, 0x7F, 0x80),
    "float32": (4, 0x7F, 0x80),
    "float64": (8, 0x7F, 0xF0),
    "complex64": (4, 0x7F, 0x80),
    "complex128": (8, 0x7F, 0xF0),
}
FINITE, INFINITE, NAN = range(3)
# For the dtypes of one byte: what it holds without its sign, if that is not finite.
_BYTES = {
    "float8_e5m2": {0x7C: INFINITE, 0x7D: NAN, 0x7E: NAN, 0x7F: NAN},
    "float8_e4m3fn": {0x7F: NAN},
}
FLOATS = frozenset({*_LAYOUTS, *_BYTES})


def worst_value(data: bytes, dtype: str) -> int:
    """Returns NAN, INFINITE or FINITE. It tests all numbers at once, as one integer of flags."""
    if dtype in _BYTES:
        found = (
            kind for byte, kind in _BYTES[dtype].items() if byte in data or byte | 0x80 in data
        )
        return max(found, default=FINITE)
    width, high, low = _LAYOUTS[dtype]

    def flags(position: int, mask: int, wanted: int) -> int:
        table = bytes(byte & mask == wanted for byte in range(256))
        return int.from_bytes(data[position::width].translate(table), "little")

    special = flags(width - 1, high, high)
    special = special and special & flags(width - 2, low, low)
    if not special:
        return FINITE
    infinite = special
    for position, exponent in enumerate([*[0] * (width - 2), low, high | 0x80]):
        infinite &= flags(position, 0xFF ^ exponent, 0)
    return INFINITE if infinite == special else NAN
