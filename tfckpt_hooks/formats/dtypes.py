"""TensorFlow's dtypes, by the number that an index gives them."""

from __future__ import annotations

from typing import NamedTuple


class Dtype(NamedTuple):
    name: str
    width: int | None  # The bytes of an element, or None if they vary.


DT_STRING, DT_VARIANT = 7, 21
DTYPES = {
    1: Dtype("float32", 4),
    2: Dtype("float64", 8),
    3: Dtype("int32", 4),
    4: Dtype("uint8", 1),
    5: Dtype("int16", 2),
    6: Dtype("int8", 1),
    DT_STRING: Dtype("string", None),
    8: Dtype("complex64", 8),
    9: Dtype("int64", 8),
    10: Dtype("bool", 1),
    11: Dtype("qint8", 1),
    12: Dtype("quint8", 1),
    13: Dtype("qint32", 4),
    14: Dtype("bfloat16", 2),
    15: Dtype("qint16", 2),
    16: Dtype("quint16", 2),
    17: Dtype("uint16", 2),
    18: Dtype("complex128", 16),
    19: Dtype("float16", 2),
    DT_VARIANT: Dtype("variant", None),
    22: Dtype("uint32", 4),
    23: Dtype("uint64", 8),
    24: Dtype("float8_e5m2", 1),
    25: Dtype("float8_e4m3fn", 1),
    29: Dtype("int4", 1),
    30: Dtype("uint4", 1),
}
