"""Varints and protocol-buffer fields, so that reading an index needs no TensorFlow."""

from __future__ import annotations

from typing import Iterator

_UINT64 = 2**64 - 1
_FIXED_WIDTHS = {1: 8, 5: 4}
_GROUP = 3


class FormatError(ValueError):
    """Bytes that are truncated, or are not what their name says."""


class UnknownFormat(FormatError):
    """Bytes that we do not read, and so cannot call damaged. TensorFlow may well load them."""


class RefusedFormat(UnknownFormat):
    """Bytes that we do not read, and that TensorFlow does not load either."""


def varint(value: int) -> bytes:
    value &= _UINT64
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the value at offset `at`, and the offset after it."""
    value = shift = 0
    while at < len(data) and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _UINT64, at
        shift += 7
    raise FormatError("a number is cut short")


def number_field(tag: int, value: int) -> bytes:
    """Encodes a number. Zero is left out, as in proto3."""
    return varint(tag << 3) + varint(value) if value else b""


def fixed32_field(tag: int, value: int) -> bytes:
    return varint(tag << 3 | 5) + value.to_bytes(4, "little") if value else b""


def bytes_field(tag: int, value: bytes) -> bytes:
    return varint(tag << 3 | 2) + varint(len(value)) + value


def read_fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields (tag, number, bytes) for each field; the part that does not apply is 0 or empty."""
    at = 0
    while at < len(data):
        key, at = read_varint(data, at)
        tag, kind = key >> 3, key & 7
        if kind == 0:
            number, at = read_varint(data, at)
            yield tag, number, b""
            continue
        if kind == 2:
            width, at = read_varint(data, at)
        elif kind in _FIXED_WIDTHS:
            width = _FIXED_WIDTHS[kind]
        elif kind == _GROUP:
            raise UnknownFormat("a record holds a group of fields, which TensorFlow never writes")
        else:
            raise FormatError(f"unknown field type {kind}")
        if at + width > len(data):
            raise FormatError("a field is cut short")
        value, at = data[at : at + width], at + width
        yield (tag, 0, value) if kind == 2 else (tag, int.from_bytes(value, "little"), b"")
