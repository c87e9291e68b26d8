"""A checkpoint's `.index`: which tensor lies where, with what checksum."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, Iterator, List, NamedTuple, Sequence, Tuple

from tfckpt_hooks.formats import crc, table, wire
from tfckpt_hooks.formats.dtypes import DT_STRING, DT_VARIANT
from tfckpt_hooks.formats.wire import FormatError, RefusedFormat, UnknownFormat

MAX_INDEX_BYTES = table.MAX_TABLE_BYTES
MAX_ENTRIES = 250_000
_MAX_SHARDS = 99_999
_MAX_OVERLAP = 64
_MAX_FIELDS = 16  # In one record, besides its slices. TensorFlow writes six at most.
_MAX_KEY_BYTES = 4 * MAX_INDEX_BYTES

# A slice's (start, length) in each dimension; a length of -1 takes the whole dimension.
Extents = Tuple[Tuple[int, int], ...]


class Entry(NamedTuple):
    """One stored tensor or slice; or, with `slices`, the list of a partitioned tensor's slices."""

    dtype: int
    shape: bytes  # A TensorShapeProto. It and `slices` are decoded by `list_tensors`.
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[bytes, ...] = ()

    @property
    def crc_covers_stored_bytes(self) -> bool:
        return self.dtype not in (DT_STRING, DT_VARIANT)


ShardContents = List[Tuple[bytes, Entry]]


class Index(NamedTuple):
    shard_count: int
    entries: dict[bytes, Entry]

    def by_shard(self) -> list[ShardContents]:
        """Returns what each shard stores, in file order."""
        shards: list[ShardContents] = [[] for _ in range(self.shard_count)]
        for key, entry in sorted(self.entries.items(), key=lambda e: (e[1].offset, e[1].size)):
            if not entry.slices:
                shards[entry.shard].append((key, entry))
        return shards


def parse_index(data: bytes) -> Index:
    check_index_size(len(data))
    items = table.read_table(data)
    key, header = next(items, (None, b""))
    if key != b"":
        raise FormatError("it has no valid header")
    shard_count = _parse_header(header)
    entries = {}
    key_bytes = slice_count = 0
    for key, value in items:
        entries[key] = _parse_entry(value)
        key_bytes += len(key)
        slice_count += len(entries[key].slices)
        if entries[key].shard >= shard_count:
            raise FormatError(f"{tensor_name(key)} lies in a shard that does not exist")
        if max(len(entries), slice_count) > MAX_ENTRIES:
            raise UnknownFormat(f"it is over the limit of {MAX_ENTRIES:,} tensors and slices")
        if key_bytes > _MAX_KEY_BYTES:
            raise UnknownFormat(f"its names are over the limit of {_MAX_KEY_BYTES >> 20} MiB")
    _check_overlap(entries.values())
    return Index(shard_count, entries)


def check_index_size(size: int) -> None:
    if size > MAX_INDEX_BYTES:
        raise UnknownFormat(
            f"at {size:,} bytes it is over the limit of {MAX_INDEX_BYTES >> 20} MiB"
        )


def serialize_index(index: Index) -> bytes:
    header = wire.number_field(1, index.shard_count) + wire.bytes_field(3, wire.number_field(1, 1))
    items = [(key, _serialize_entry(entry)) for key, entry in index.entries.items()]
    return table.write_table([(b"", header), *items])


def merge_indexes(shards: Sequence[Index]) -> Index:
    """Joins the indexes of single-shard bundles; the i-th becomes shard i."""
    entries: dict[bytes, Entry] = {}
    for number, index in enumerate(shards):
        for key, entry in index.entries.items():
            add_entry(entries, key, entry if entry.slices else entry._replace(shard=number))
    return Index(len(shards), entries)


def add_entry(entries: dict[bytes, Entry], key: bytes, entry: Entry) -> None:
    if key in entries:
        if not (entry.slices and entries[key].slices):
            raise FormatError(f"{tensor_name(key)} is stored twice")
        entry = entry._replace(slices=entries[key].slices + entry.slices)
    entries[key] = entry


def encode_shape(shape: Sequence[int]) -> bytes:
    return b"".join(wire.bytes_field(2, wire.number_field(1, size)) for size in shape)


def encode_extents(extents: Extents) -> bytes:
    def extent(start: int, length: int) -> bytes:
        if length < 0:
            return b""
        return wire.number_field(1, start) + (wire.number_field(2, length) or b"\x10\x00")

    return b"".join(wire.bytes_field(1, extent(*pair)) for pair in extents)


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Returns the key of a partitioned tensor's slice, in TensorFlow's order-preserving code."""
    escaped = re.sub(b"[\0\xff]", lambda m: b"\0\xff" if m[0] == b"\0" else b"\xff\0", name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    bounds = b"".join(_ordered_signed(number) for pair in extents for number in pair)
    return b"\0" + escaped + b"\0\1" + rank + bounds


def tensor_name(key: bytes) -> str:
    """Returns the name that a user knows the tensor or slice under `key` by."""
    name = key[1:].partition(b"\0\1")[0] if key.startswith(b"\0") else key
    return name.decode(errors="replace")


def _parse_header(header: bytes) -> int:
    """Returns the number of shards, if the bundle is of a kind that we understand."""
    fields = list(itertools.islice(wire.read_fields(header), _MAX_FIELDS + 1))
    if len(fields) > _MAX_FIELDS:
        raise UnknownFormat("its header is over the limit of fields")
    _check_version(b"".join(value for tag, _, value in fields if tag == 3))
    numbers = {tag: number for tag, number, value in fields if not value}
    shard_count, is_little_endian = numbers.get(1, 0), not numbers.get(2)
    if not shard_count:
        raise FormatError("it has no valid header")
    if not is_little_endian:
        raise UnknownFormat("its numbers are big-endian, which only TensorFlow itself reads")
    if shard_count > _MAX_SHARDS:
        raise UnknownFormat(f"it is over the limit of {_MAX_SHARDS:,} shards")
    return shard_count


def _check_overlap(entries: Iterable[Entry]) -> None:
    """Refuses tensors that share their bytes so often that checking them would never end."""
    ends: dict[int, int] = {}
    total = 0
    for entry in entries:
        total += entry.size
        ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
    if total > _MAX_OVERLAP * sum(ends.values()):
        raise UnknownFormat(f"its tensors are over {_MAX_OVERLAP} times the size of its shards")


def _check_version(version: bytes) -> None:
    """Refuses the versions that TensorFlow does, whose every release reads as version 1."""
    for tag, number, packed in wire.read_fields(version):
        barred, at = {number}, 0
        while at < len(packed):
            number, at = wire.read_varint(packed, at)
            barred.add(number)
        negative = number >= 2**63
        if {1: negative, 2: number > 1 and not negative, 3: 1 in barred}.get(tag):
            raise RefusedFormat("it is of a bundle version that TensorFlow refuses")


def _ordered_signed(number: int) -> bytes:
    width = (~number if number < 0 else number).bit_length() // 7 + 1
    marker = ((1 << width) - 1) << (7 * width)
    return (number % (1 << 8 * width) ^ marker).to_bytes(width, "big")


def _parse_entry(data: bytes) -> Entry:
    numbers, shape = {}, b""
    slices: list[bytes] = []
    for position, (tag, number, value) in enumerate(wire.read_fields(data)):
        if position - len(slices) > _MAX_FIELDS or len(slices) > MAX_ENTRIES:
            raise UnknownFormat("a tensor's record is over the limit of fields")
        if tag == 2:
            shape += value  # Protocol buffers join the parts of a message.
        elif tag == 7:
            slices.append(value)
        elif tag < 7 and not value:
            numbers[tag] = number
    dtype, shard, offset, size, masked = (numbers.get(tag, 0) for tag in (1, 3, 4, 5, 6))
    if slices:
        return Entry(dtype, shape, slices=tuple(slices))
    return Entry(dtype, shape, shard, offset, size, crc.unmask(masked))


def _serialize_entry(entry: Entry) -> bytes:
    def fields() -> Iterator[bytes]:
        yield wire.number_field(1, entry.dtype) + wire.bytes_field(2, entry.shape)
        yield from (wire.bytes_field(7, extents) for extents in entry.slices)
        if not entry.slices:
            yield wire.number_field(3, entry.shard) + wire.number_field(4, entry.offset)
            yield wire.number_field(5, entry.size) + wire.fixed32_field(6, crc.mask(entry.crc))

    return b"".join(fields())
