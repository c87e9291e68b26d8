"""The sorted key-value table that a `.index` file is stored in (LevelDB's)."""

from __future__ import annotations

import os
import struct
from typing import Iterable, Iterator

from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat, read_varint, varint

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_HANDLES_SIZE = 40
_FOOTER_SIZE = _HANDLES_SIZE + len(MAGIC)
_TRAILER_SIZE = 5
_BLOCK_SIZE = 256 * 1024
_RESTART_INTERVAL = 16
_MAX_KEY_SIZE = 4096
_PLAIN, _SNAPPY = 0, 1
MAX_TABLE_BYTES = 16 * 2**20  # As stored, and also with its blocks expanded.


def read_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields every (key, value) in order, having checked each block's CRC."""
    if len(data) < _FOOTER_SIZE or not data.endswith(MAGIC):
        raise FormatError("it is truncated, or is not a checkpoint index")
    handles = data[-_FOOTER_SIZE : -len(MAGIC)]
    _, _, at = _read_handle(handles, 0)
    offset, size, _ = _read_handle(handles, at)
    locations = _load_block(data, offset, size, MAX_TABLE_BYTES)
    read_up_to, room = 0, MAX_TABLE_BYTES - len(locations)
    last_key = None
    for _, handle in _read_block(locations):
        offset, size, _ = _read_handle(handle, 0)
        # Blocks that overlapped would let a small file describe an endless table.
        if offset < read_up_to:
            raise UnknownFormat("its blocks overlap")
        read_up_to = offset + size + _TRAILER_SIZE
        block, key_before = _load_block(data, offset, size, room), last_key
        room -= len(block)
        for key, value in _read_block(block):
            if last_key is not None and key <= last_key:
                raise UnknownFormat("its keys are out of order")
            last_key = key
            yield key, value
        if last_key == key_before:  # Or a million of them would slip past any limit on entries.
            raise UnknownFormat("a block is empty")


def write_table(items: Iterable[tuple[bytes, bytes]]) -> bytes:
    out = bytearray()
    locations = []
    for block in _split_into_blocks(sorted(items)):
        locations.append((block[-1][0], _append_block(out, block, _RESTART_INTERVAL)))
    handles = _append_block(out, [], 1) + _append_block(out, locations, 1)
    return bytes(out) + handles.ljust(_HANDLES_SIZE, b"\0") + MAGIC


def _read_handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = read_varint(data, at)
    size, at = read_varint(data, at)
    return offset, size, at


def _load_block(data: bytes, offset: int, size: int, room: int) -> bytes:
    """Returns the block, checked, and expanded to at most `room` bytes."""
    if size < 4 or offset + size + _TRAILER_SIZE > len(data) - _FOOTER_SIZE:
        raise FormatError("a block lies outside the file")
    compression, stored_crc = struct.unpack_from("<BI", data, offset + size)
    block = data[offset : offset + size]
    if crc.crc32c(bytes([compression]), crc.crc32c(block)) != crc.unmask(stored_crc):
        raise FormatError("a block fails its checksum")
    if compression not in (_PLAIN, _SNAPPY):
        raise UnknownFormat(f"a block has compression {compression}, which is not Snappy")
    # A Snappy block begins with its full length, and the library holds it to that.
    if (size if compression == _PLAIN else read_varint(block, 0)[0]) > room:
        raise UnknownFormat(f"it expands to over the limit of {MAX_TABLE_BYTES >> 20} MiB")
    return block if compression == _PLAIN else _expand_snappy(block)


def _expand_snappy(block: bytes) -> bytes:
    # Few indexes need it, so the others do not pay for loading it.
    import cramjam  # type: ignore[import-not-found, unused-ignore]

    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise FormatError("a block is not valid Snappy") from error


def _read_block(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    at, key = 0, b""
    while at < end:
        shared, at = read_varint(block, at)
        key_size, at = read_varint(block, at)
        value_size, at = read_varint(block, at)
        if shared > len(key) or at + key_size + value_size > end:
            raise FormatError("an entry lies outside its block")
        if shared + key_size > _MAX_KEY_SIZE:
            raise UnknownFormat(f"a name is longer than {_MAX_KEY_SIZE} bytes")
        key = key[:shared] + block[at : at + key_size]
        at += key_size + value_size
        yield key, block[at - value_size : at]


def _split_into_blocks(items: list[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    start = size = 0
    for end, (key, value) in enumerate(items, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_SIZE or end == len(items):
            yield items[start:end]
            start, size = end, 0


def _append_block(out: bytearray, items: list[tuple[bytes, bytes]], interval: int) -> bytes:
    """Adds a block to `out`, and returns its handle."""
    block, restarts, last_key = bytearray(), [0], b""
    for position, (key, value) in enumerate(items):
        if position and position % interval == 0:
            restarts.append(len(block))
            last_key = b""
        shared = len(os.path.commonprefix([key, last_key]))  # noqa: RUF071
        block += varint(shared) + varint(len(key) - shared) + varint(len(value))
        block += key[shared:] + value
        last_key = key
    block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
    handle = varint(len(out)) + varint(len(block))
    block.append(_PLAIN)
    out += block + struct.pack("<I", crc.mask(crc.crc32c(bytes(block))))
    return handle
