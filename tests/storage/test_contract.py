"""What the docstrings of Store promise, on every store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.support import put
from tfckpt_hooks.errors import CheckpointError, NotFound, PreconditionFailed, TransientError
from tfckpt_hooks.formats.crc import crc32c
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.store import ABSENT, CHUNK_BYTES, MAX_COMPOSE_SOURCES, Body

pytestmark = pytest.mark.oldest_stack


@pytest.fixture(params=["folder", "gcs"])
def store(request, tmp_path):
    if request.param == "folder":
        return FolderStore(tmp_path / "run", Clock())
    return request.getfixturevalue("connect")()


def listed(store, prefix="", recursive=True):
    return [info.name for info in store.list(prefix, recursive)]


def test_a_new_store_is_empty(store):
    assert (store.stat("a"), listed(store)) == (None, [])


@pytest.mark.parametrize("size", [0, 1, 2 * CHUNK_BYTES + 1])
def test_what_is_written_is_described_and_read_back(store, size):
    data = (b"\r\n--\0\xff7" * size)[:size]
    info = put(store, "a/b", data)
    assert (info.name, info.size, info.crc) == ("a/b", size, crc32c(data))
    assert store.stat("a/b") == info
    assert store.read_all(info) == data
    assert [(i.generation, store.crc_of(i)) for i in store.list("a")] == [
        (info.generation, info.crc)
    ]


@pytest.mark.parametrize(
    "name", ["a b", "a+b", "a%2Fb", "a#b?c&d=e", "é/日本", "a\"b'", "x/compose"]
)
def test_odd_names_are_taken_literally(store, name):
    info = store.compose(name, [put(store, name)] * 2, store.stat(name).generation)
    assert listed(store, name) == [name]
    assert store.read_all(info) == b"datadata"
    store.delete(name, info.generation)
    assert listed(store) == []


def test_ranges_behave_like_slices(store):
    info = put(store, "a", b"0123456789")
    for start, end in [(0, 1), (3, 7), (9, 10), (4, 4), (7, 3), (8, 99), (10, 12)]:
        assert store.read(info, start, end) == b"0123456789"[start:end]
    assert list(store.read_chunks(info, 0, 2**60)) == [b"0123456789"]


def test_a_name_is_neither_a_folder_nor_inside_an_object(store):
    put(store, "a/b")
    assert (store.stat("a"), store.stat("a/b/c"), listed(store, "a/b/")) == (None, None, [])


def test_changes_need_the_live_generation(store):
    old = put(store, "a", b"old")
    new = put(store, "a", b"new", old.generation)
    source = put(store, "source")
    for generation in (ABSENT, old.generation):
        with pytest.raises(PreconditionFailed):
            put(store, "a", b"bad", generation)
        with pytest.raises(PreconditionFailed):
            store.compose("a", [source], generation, consume=True)
        with pytest.raises(PreconditionFailed):
            store.delete("a", generation)
    with pytest.raises(PreconditionFailed):
        put(store, "absent", b"bad", old.generation)
    assert list(map(store.stat, ["a", "source", "absent"])) == [new, source, None]


def test_one_of_many_racing_writers_wins(store):
    with ThreadPoolExecutor(6) as pool:
        writes = [pool.submit(put, store, "a", bytes([number])) for number in range(6)]
    (winner,) = [w for w in writes if not isinstance(w.exception(), PreconditionFailed)]
    assert store.stat("a") == winner.result()


def test_a_replaced_or_deleted_generation_cannot_be_used(store):
    replaced, deleted = put(store, "a", b"old"), put(store, "b")
    put(store, "a", b"new", replaced.generation)
    for _ in range(2):
        store.delete("b", deleted.generation)
    for gone in (replaced, deleted):
        with pytest.raises(NotFound):
            store.read(gone, 0, 1)
        with pytest.raises(NotFound):
            store.compose("c", [gone], ABSENT)
    assert listed(store) == ["a"]


def test_bytes_that_fail_their_checksum_are_not_stored(store):
    with pytest.raises(TransientError):
        store.write("a", Body.of_bytes(b"data")._replace(crc=1), ABSENT)
    assert listed(store) == []


def test_bytes_without_a_checksum_are_stored_and_theirs_is_reported(store):
    body = Body.of_bytes(b"data")
    assert store.write("a", body._replace(crc=None), ABSENT).crc == body.crc


def test_a_source_file_that_shrank_is_a_permanent_error(store, tmp_path):
    path = tmp_path / "source"
    path.write_bytes(b"0123456789")
    body = Body.of_file(path, 2, 8)
    assert store.read_all(store.write("a", body, ABSENT)) == b"234567"
    path.write_bytes(b"012")
    with pytest.raises(CheckpointError, match="cut short") as caught:
        store.write("b", body, ABSENT)
    assert not isinstance(caught.value, TransientError)
    assert listed(store) == ["a"]


def test_listings_are_whole_and_in_order_past_one_page(store):
    names = sorted(["d-1", "d/x", "d/y/z", "d0", "e/x", *(f"m-{n}" for n in range(12))])
    for name in names:
        put(store, name)
    assert listed(store) == names
    assert listed(store, "m-1") == ["m-1", "m-10", "m-11"]
    assert listed(store, "d", recursive=False) == ["d-1", "d0"]
    assert [folder for page in store.pages("d/", False) for folder in page.folders] == ["d/y/"]


@pytest.mark.parametrize("consume", [False, True])
@pytest.mark.parametrize("count", [1, MAX_COMPOSE_SOURCES])
def test_compose_joins_in_the_order_given(store, count, consume):
    pieces = [bytes([number]) * (number % 3) for number in range(count)]
    parts = [put(store, f"parts/{-number}", piece) for number, piece in enumerate(pieces)]
    info = store.compose("whole", parts, ABSENT, consume)
    assert (store.read_all(info), info.crc) == (b"".join(pieces), crc32c(b"".join(pieces)))
    assert len(listed(store, "parts/")) == (0 if consume else count)


@pytest.mark.parametrize("consume", [False, True])
def test_an_object_can_be_composed_onto_itself(store, consume):
    first = put(store, "a", b"head")
    same = store.compose("a", [first], first.generation, consume)
    assert same.generation != first.generation
    longer = store.compose("a", [same, put(store, "b", b"tail")], same.generation, consume)
    assert store.read_all(longer) == b"headtail"


@pytest.mark.parametrize("consume", [False, True])
def test_a_copy_needs_a_free_name_and_has_the_same_bytes(store, consume):
    source, taken = put(store, "a", b"weights"), put(store, "taken")
    with pytest.raises(PreconditionFailed):
        store.copy("taken", source, ABSENT, consume)
    copy = store.copy("b", source, ABSENT, consume)
    assert (store.read_all(copy), store.stat("taken")) == (b"weights", taken)
    assert consume or store.stat("a") == source


def test_a_reader_that_holds_a_file_open_sees_what_is_appended(tmp_path):
    store = FolderStore(tmp_path, Clock())
    first = put(store, "events", b"head")
    with open(tmp_path / "events", "rb") as reader:
        assert reader.read() == b"head"
        store.compose("events", [first, put(store, "b", b"tail")], first.generation, consume=True)
        assert reader.read() == b"tail"
