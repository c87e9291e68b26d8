"""A checkpoint's data shards: writing one from pieces, and checking stored bytes against it."""

from __future__ import annotations

import itertools
import math
import struct
from typing import Callable, Iterable, NamedTuple, Sequence

from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.batches import in_batches
from tfckpt_hooks.formats.dtypes import DT_STRING, DT_VARIANT
from tfckpt_hooks.formats.index import (
    Entry,
    Extents,
    Index,
    ShardContents,
    add_entry,
    encode_extents,
    encode_shape,
    slice_key,
    tensor_name,
)
from tfckpt_hooks.formats.wire import FormatError, read_fields, read_varint, varint

RangeReader = Callable[[int, int], Iterable[bytes]]


class TensorSpec(NamedTuple):
    """A tensor as SaveV2 is told of it."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    slice_spec: str = ""  # Such as "10 4 0,5:-": the whole shape, then this slice of it.


class ShardWriter:
    """Lays tensors end to end through `write`, piece by piece, and builds their index."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._offset = 0
        self.index = Index(1, {})

    def add_numbers(self, spec: TensorSpec, pieces: Iterable[bytes]) -> None:
        size = checksum = 0
        for piece in pieces:
            self._write(piece)
            size += len(piece)
            checksum = crc.crc32c(piece, checksum)
        self.add_stored(spec, size, checksum)

    def add_strings(self, spec: TensorSpec, strings: Sequence[bytes]) -> None:
        lengths = [len(string) for string in strings]
        checksum = _crc_of_lengths(lengths)
        lengths_check = struct.pack("<I", crc.mask(checksum))
        stored_lengths, body = b"".join(map(varint, lengths)), lengths_check + b"".join(strings)
        self._write(stored_lengths)
        self._write(body)
        self.add_stored(spec, len(stored_lengths) + len(body), crc.crc32c(body, checksum))

    def add_serialized_variants(self, name: str, tensor_proto: bytes) -> None:
        """Takes a variant tensor as SerializeTensor gives it: all lengths, then all elements."""
        fields = {tag: value for tag, _, value in read_fields(tensor_proto)}
        dimensions = (dimension for _, _, dimension in read_fields(fields.get(2, b"")))
        shape = tuple(sum(size for _, size, _ in read_fields(one)) for one in dimensions)
        content, lengths, at = fields.get(4, b""), [], 0
        for _ in range(math.prod(shape)):
            length, at = read_varint(content, at)
            lengths.append(length)
        size = checksum = 0
        for length in lengths:
            element = content[at : at + length]
            at += length
            checksum = crc.crc32c(element, crc.crc32c(struct.pack("<Q", length), checksum))
            check = struct.pack("<I", crc.mask(checksum))
            checksum = crc.crc32c(check, checksum)
            for stored in (varint(length), element, check):
                self._write(stored)
                size += len(stored)
        self.add_stored(TensorSpec(name, DT_VARIANT, shape), size, checksum)

    def add_stored(self, spec: TensorSpec, size: int, checksum: int) -> None:
        """Enters a tensor in the index whose bytes are written already."""
        key = spec.name.encode()
        if spec.slice_spec:
            whole_shape, extents = parse_slice_spec(spec.slice_spec)
            if any(length >= 0 for _, length in extents) and whole_shape != spec.shape:
                listing = Entry(
                    spec.dtype, encode_shape(whole_shape), slices=(encode_extents(extents),)
                )
                add_entry(self.index.entries, key, listing)
                key = slice_key(key, extents)
        entry = Entry(spec.dtype, encode_shape(spec.shape), 0, self._offset, size, checksum)
        add_entry(self.index.entries, key, entry)
        self._offset += size


def shard_size(contents: ShardContents) -> int:
    return max((entry.offset + entry.size for _, entry in contents), default=0)


def split_contents(contents: ShardContents, at: int) -> tuple[ShardContents, ShardContents]:
    """Returns the tensors that end by that offset, and the others with offsets counted from it."""
    count = sum(entry.offset + entry.size <= at for _, entry in contents)
    rest = [(key, entry._replace(offset=entry.offset - at)) for key, entry in contents[count:]]
    return contents[:count], rest


def is_packed(contents: ShardContents, size: int) -> bool:
    """Tells whether each byte of a shard of that size belongs to just one tensor."""
    starts = [entry.offset for _, entry in contents]
    return [*starts, size] == [0, *itertools.accumulate(entry.size for _, entry in contents)]


def shard_crc(contents: ShardContents, read: RangeReader, size: int = 0) -> int:
    """Returns the CRC of the whole shard, if it is sound and any padding, up to `size`, is zeros.

    It reads only strings and variants, and raises FormatError if one of them is damaged.
    """
    pieces, at = [], 0
    for (_, entry), checksum in zip(contents, stored_crcs(contents, read)):
        if entry.offset > at:
            pieces.append((crc.of_zeros(entry.offset - at), entry.offset - at))
        pieces.append((checksum, entry.size))
        at = max(at, entry.offset + entry.size)
    padding = max(0, size - at)
    return crc.concatenate([*pieces, (crc.of_zeros(padding), padding)])


def stored_crcs(contents: ShardContents, read: RangeReader) -> list[int]:
    """Returns the CRC of each tensor's stored bytes. For strings and variants it reads them."""
    encoded = check_tensors(
        [item for item in contents if not item[1].crc_covers_stored_bytes], read
    )
    return [encoded.get(key, entry.crc) for key, entry in contents]


def check_tensors(contents: ShardContents, read: RangeReader) -> dict[bytes, int]:
    """Reads the tensors, and returns the CRC of each one's stored bytes, by key.

    Raises FormatError, naming the tensor, if one is damaged.
    """
    found = {}
    spans = in_batches(contents, lambda item: (item[1].offset, item[1].offset + item[1].size))
    for start, end, batch in spans:
        shared = b"".join(read(start, end)) if len(batch) > 1 else None
        for key, entry in batch:
            at = entry.offset - start
            chunks = read(start, end) if shared is None else [shared[at : at + entry.size]]
            if entry.crc_covers_stored_bytes:
                found[key] = tensor_crc = crc.crc32c_of_chunks(chunks)
            else:
                stored = b"".join(chunks)
                found[key], tensor_crc = crc.crc32c(stored), _crc_of_encoded(entry.dtype, stored)
            if tensor_crc != entry.crc:
                raise FormatError(f"tensor {tensor_name(key)} fails its checksum")
    return found


def _crc_of_encoded(dtype: int, stored: bytes) -> int:
    try:
        return _crc_of_strings(stored) if dtype == DT_STRING else _crc_of_variants(stored)
    except FormatError:
        return -1


def parse_slice_spec(text: str) -> tuple[tuple[int, ...], Extents]:
    *shape, slices = text.split()
    bounds = [("0,-1" if part == "-" else part).split(",") for part in slices.split(":")]
    return tuple(map(int, shape)), tuple((int(start), int(length)) for start, length in bounds)


def _crc_of_lengths(lengths: Iterable[int]) -> int:
    return crc.crc32c(b"".join(n.to_bytes(4 if n < 2**32 else 8, "little") for n in lengths))


def _crc_of_strings(stored: bytes) -> int:
    # The lengths end where they, their 4-byte check and the strings add up to the whole.
    lengths, at, total = [], 0, 0
    while at + 4 + total < len(stored):
        length, at = read_varint(stored, at)
        lengths.append(length)
        total += length
    return crc.crc32c(stored[at:], _crc_of_lengths(lengths))


def _crc_of_variants(stored: bytes) -> int:
    checksum = at = 0
    while at < len(stored):
        length, at = read_varint(stored, at)
        checksum = crc.crc32c(struct.pack("<Q", length), checksum)
        checksum = crc.crc32c(stored[at : at + length + 4], checksum)
        at += length + 4
    return checksum
