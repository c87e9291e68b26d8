"""Bundles that TensorFlow reads, though its open-source Saver never writes them so."""

import struct

import cramjam

from tfckpt_hooks.formats import crc, names, table
from tfckpt_hooks.formats.index import Entry, Index, encode_shape, serialize_index
from tfckpt_hooks.formats.wire import bytes_field, number_field, varint

PREFIX = "model.ckpt-1"
VALUES = {"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0], "tied": [1.0, 2.0, 3.0]}


def compressed_table(blocks, compress=cramjam.snappy.compress_raw, kind=1):
    out = bytearray()

    def append(items):
        plain = bytearray()
        table._append_block(plain, items, 1)
        block = bytes(compress(bytes(plain[:-5]))) + bytes([kind])
        handle = varint(len(out)) + varint(len(block) - 1)
        out.extend(block + struct.pack("<I", crc.mask(crc.crc32c(block))))
        return handle

    locations = [(block[-1][0], append(block)) for block in blocks]
    handles = append([]) + append(locations)
    return bytes(out) + handles.ljust(40, b"\0") + table.MAGIC


def make_bundle(order="<", padding=b"", shared=False, shards=1, header=b"", edit=None, kind=0):
    """Returns the files of a checkpoint of VALUES. `edit` changes the record of tensor "b"."""
    data, entries = b"", {}
    for name, values in VALUES.items():
        stored = struct.pack(f"{order}{len(values)}f", *values)
        at = data.index(stored) if shared and stored in data else len(data)
        data += stored + padding if at == len(data) else b""
        shape = encode_shape([len(values)])
        entries[name.encode()] = Entry(1, shape, 0, at, len(stored), crc.crc32c(stored))
    items = dict(table.read_table(serialize_index(Index(shards, entries))))
    items[b""] += header
    items[b"b"] += edit or b""
    blocks = [[item] for item in items.items()]
    index = compressed_table(blocks, kind=kind) if kind else table.write_table(items.items())
    return {
        f"{PREFIX}.{names.data_suffix(0, shards)}": data,
        f"{PREFIX}.index": index,
        "checkpoint": b'model_checkpoint_path: "model.ckpt-1"\n',
    }


UNDERSTOOD = {
    "snappy": make_bundle(kind=1),
    "aligned": make_bundle(padding=bytes(20)),
    "padded with other bytes": make_bundle(padding=b"junk"),
    "tensors share bytes": make_bundle(shared=True),
    "an unused shard is absent": make_bundle(shards=2),
    "a later producer": make_bundle(header=bytes_field(3, number_field(1, 7))),
    "fields that TensorFlow skips": make_bundle(
        header=number_field(9, 1), edit=bytes_field(4, b"x") + bytes_field(2, b"") + b"\x48\x01"
    ),
}
BIG_ENDIAN = make_bundle(order=">", header=number_field(2, 1))
NOT_UNDERSTOOD = {
    "big-endian": BIG_ENDIAN,
    "compression 2": make_bundle(kind=2),
    "unknown dtype 99": make_bundle(edit=number_field(1, 99)),
    "does not fit its shape": make_bundle(edit=number_field(1, 2)),
    "group of fields": make_bundle(edit=b"\x4b\x4c"),
    "slice of b is missing": make_bundle(edit=bytes_field(7, bytes_field(1, number_field(2, 1)))),
}
