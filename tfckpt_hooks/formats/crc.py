"""CRC32C arithmetic. Values are plain unless a name says masked."""

from __future__ import annotations

import base64
import functools
from typing import Iterable

import google_crc32c

_POLYNOMIAL = 0x82F63B78  # Bit-reversed, so x**0 is the top bit.
_ONE = 1 << 31
_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF


def crc32c(data: bytes | memoryview, previous: int = 0) -> int:
    """Returns the CRC of `data`, continuing from the CRC of what came before it."""
    try:
        return int(google_crc32c.extend(previous, data))
    except TypeError:  # Before 1.9 it takes bytes only.
        viewed = memoryview(data).obj
        is_all_of_it = isinstance(viewed, bytes) and len(viewed) == len(data)
        return int(google_crc32c.extend(previous, viewed if is_all_of_it else bytes(data)))


def crc32c_of_chunks(chunks: Iterable[bytes | memoryview]) -> int:
    crc = 0
    for chunk in chunks:
        crc = crc32c(chunk, crc)
    return crc


def concatenate(pieces: Iterable[tuple[int, int]]) -> int:
    """Returns the CRC of pieces laid end to end, from each one's (crc, size) alone."""
    whole = 0
    for crc, size in pieces:
        whole = _multiply(whole, _shift(size)) ^ crc
    return whole


def of_zeros(size: int) -> int:
    """Returns the CRC of that many zero bytes."""
    return _multiply(_WORD, _shift(size)) ^ _WORD


def mask(crc: int) -> int:
    """Returns a CRC in the form in which TensorFlow's files store it."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


def to_base64(crc: int) -> str:
    """Returns a CRC in the form in which Cloud Storage sends it."""
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def from_base64(text: str) -> int:
    return int.from_bytes(base64.b64decode(text), "big")


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & _WORD
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """Returns what appending `size` bytes multiplies a CRC by: x**(8 * size), reduced."""
    if size < 2:
        return _ONE >> (8 * size)
    half = _shift(size // 2)
    return _multiply(_multiply(half, half), _shift(size % 2))
