from hypothesis import given
from hypothesis import strategies as st

from tests.formats.seeded import seeded
from tfckpt_hooks.formats import crc


def test_the_standard_vector_has_its_published_forms():
    assert crc.crc32c(b"123456789") == 0xE3069283
    assert crc.to_base64(0xE3069283) == "4waSgw=="
    assert crc.mask(0) == 0xA282EAD8


@seeded(50)
@given(st.lists(st.binary(max_size=300)))
def test_the_crc_of_a_whole_follows_from_its_pieces(pieces):
    whole = crc.crc32c(b"".join(pieces))
    assert crc.concatenate((crc.crc32c(piece), len(piece)) for piece in pieces) == whole
    assert crc.crc32c_of_chunks(pieces) == whole


def test_terabyte_pieces_join_alike_in_any_grouping():
    a, b, c = (1, 2**40 + 1), (2, 3 * 2**40), (3, 2**33 - 1)
    assert crc.concatenate([a, (crc.concatenate([b, c]), b[1] + c[1])]) == crc.concatenate(
        [a, b, c]
    )


@seeded(50)
@given(st.integers(0, 2**32 - 1))
def test_stored_forms_convert_back(value):
    assert crc.unmask(crc.mask(value)) == crc.from_base64(crc.to_base64(value)) == value
