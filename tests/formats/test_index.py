"""Damaged and hostile indexes."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.odd_bundles import compressed_table
from tests.formats.seeded import seeded
from tfckpt_hooks.formats import bundle, crc, index, table
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import Entry, Index, merge_indexes, parse_index, serialize_index
from tfckpt_hooks.formats.tensors import list_tensors
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat, bytes_field, varint

HEADER = (b"", b"\x08\x01")


def sample():
    data = bytearray()
    writer = ShardWriter(data.extend)
    writer.add_numbers(TensorSpec("weights", 1, (2,)), [b"abcd", b"efgh"])
    writer.add_strings(TensorSpec("words", index.DT_STRING, (3,)), [b"one", b"", b"three"])
    writer.add_numbers(TensorSpec("split", 1, (1,), "2 1,1"), [b"ijkl"])
    return writer.index, bytes(data)


def flips(data):
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        yield bytes(damaged)


def table_of_blocks(blocks, order):
    """A table with sound checksums, that points at `blocks` in any order."""
    out = bytearray()
    handles = [table._append_block(out, block, 1) for block in blocks]
    top = table._append_block(out, [(b"k", handles[number]) for number in order], 1)
    return bytes(out) + (top + top).ljust(40, b"\0") + table.MAGIC


def test_every_truncation_is_refused():
    data = serialize_index(sample()[0])
    for size in range(len(data)):
        with pytest.raises(FormatError):
            parse_index(data[:size])


def test_every_bit_flip_is_refused_or_harmless():
    sound = sample()[0]
    assert parse_index(serialize_index(sound)) == sound
    for damaged in flips(serialize_index(sound)):
        with contextlib.suppress(FormatError):
            assert parse_index(damaged) == sound


def test_every_bit_flip_of_a_shard_is_noticed():
    sound, data = sample()
    (contents,) = sound.by_shard()
    for damaged in flips(data):

        def read(start, end, damaged=damaged):
            return [damaged[start:end]]

        with pytest.raises(FormatError, match=r"tensor (weights|words|split) fails"):
            bundle.check_tensors(contents, read)
        with contextlib.suppress(FormatError):
            assert bundle.shard_crc(contents, read) != crc.crc32c(damaged)


@seeded(100)
@given(st.binary(max_size=40))
def test_checksummed_garbage_is_refused_or_usable(record):
    with contextlib.suppress(FormatError):
        assert len(parse_index(table.write_table([HEADER, (b"a", record)])).by_shard()) == 1


@pytest.mark.parametrize(
    ("items", "complaint"),
    [
        ([], "header"),
        ([(b"", b"\x08" + varint(2**40))], "limit"),
        ([(b"", b"\x08\x01" * 16 + b"\x10\x01")], "limit of fields"),
        ([HEADER, (b"a", b"\x18\x01")], "shard that does not exist"),
        ([HEADER, (b"a", b"\x12" + varint(2**60))], "cut short"),
        ([HEADER, (b"a" * 5000, b"")], "longer than"),
        ([HEADER, (b"a", b"\x08\x00" * 100)], "limit of fields"),
        ([HEADER, (b"a", b"\x3a\x00" * (index.MAX_ENTRIES + 100))], "limit of fields"),
    ],
)
def test_hostile_records_are_refused(items, complaint):
    with pytest.raises(FormatError, match=complaint):
        parse_index(table.write_table(items))


@pytest.mark.parametrize(
    ("number", "stem", "entry", "complaint"),
    [
        (index.MAX_ENTRIES + 1, b"", b"", "limit of 250,?000 tensors"),
        (index.MAX_ENTRIES // 50, b"", b"\x3a\x00" * 51, "limit of 250,?000 tensors"),
        (2**26 // 4000 + 1, b"a" * 4000, b"", "names are over"),
    ],
    ids=["tensors", "slices", "names"],
)
@pytest.mark.full
def test_an_index_over_the_limits_is_refused(number, stem, entry, complaint):
    items = [HEADER, *((stem + b"%07d" % n, entry) for n in range(number))]
    with pytest.raises(FormatError, match=complaint):
        parse_index(table.write_table(items))


@pytest.mark.parametrize(
    ("blocks", "order", "complaint"),
    [
        ([[HEADER]], [0, 0], "overlap"),
        ([[HEADER], []], [0, 1], "empty"),
        ([[HEADER, (b"b", b"")], [(b"a", b"")]], [0, 1], "out of order"),
    ],
)
def test_odd_blocks_are_not_read(blocks, order, complaint):
    with pytest.raises(UnknownFormat, match=complaint):
        parse_index(table_of_blocks(blocks, order))


def test_an_oversized_index_is_refused_with_the_limit():
    with pytest.raises(FormatError, match="limit of 16 MiB"):
        parse_index(bytes(index.MAX_INDEX_BYTES + 1))


def test_a_tensor_in_two_shards_is_refused_by_name():
    shard = Index(1, {b"weights": Entry(1, b"")})
    with pytest.raises(FormatError, match="weights is stored twice"):
        merge_indexes([shard, shard])


def test_tensors_that_share_their_bytes_without_end_are_not_read():
    with pytest.raises(UnknownFormat, match="64 times the size"):
        parse_index(
            serialize_index(Index(1, {b"%d" % n: Entry(4, b"", size=1) for n in range(65)}))
        )


def test_snappy_blocks_expand_no_further_than_a_plain_index_may_be_long():
    def blocks(count):
        return [[HEADER], *([(b"%d" % n, bytes_field(9, bytes(2**21)))] for n in range(count))]

    assert len(parse_index(compressed_table(blocks(7))).entries) == 7
    with pytest.raises(UnknownFormat, match="expands to over the limit of 16 MiB"):
        parse_index(compressed_table(blocks(8)))


@pytest.mark.parametrize(
    ("block", "complaint"),
    [(varint(2**32 - 1) + b"\0a", "over the limit"), (b"\x01\x08abc", "not valid Snappy")],
)
def test_a_snappy_block_that_lies_about_its_length_is_refused(block, complaint):
    with pytest.raises(FormatError, match=complaint):
        parse_index(compressed_table([[HEADER]], compress=lambda plain: block))


@pytest.mark.parametrize(
    ("slices", "joinable"),
    [
        (["0,2:-", "2,2:0,1", "2,2:1,3"], True),
        (["0,2:-", "1,2:-"], False),
        (["0,2:-"], False),
        (["0,2:0,2", "0,2:2,2", "2,2:0,2", "1,2:1,2"], False),
    ],
)
def test_slices_are_joinable_only_if_they_hold_each_element_once(slices, joinable):
    writer = ShardWriter(lambda data: None)
    for spec in (f"4 4 {one}" for one in slices):
        rows, columns = (4 if n < 0 else n for _, n in bundle.parse_slice_spec(spec)[1])
        writer.add_numbers(TensorSpec("w", 4, (rows, columns), spec), [bytes(rows * columns)])
    assert [tensor.is_joinable for tensor in list_tensors(writer.index)] == [joinable]
