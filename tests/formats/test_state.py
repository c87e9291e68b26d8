import codecs
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.seeded import seeded
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.state import MAX_STATE_BYTES, State, parse_state, serialize_state
from tfckpt_hooks.formats.wire import FormatError

STATE = State("é-2", ("é-1", "é-2"), (1.5, 2.5), 0.5, (("m-0", 3.0),), ("m-9",), 4)
LATEST = b'model_checkpoint_path: "m-1"\n'


@seeded(50)
@given(
    st.text(min_size=1), st.floats(allow_nan=False, allow_infinity=False), st.integers(-1, 2**63)
)
def test_what_is_written_is_read_back(path, time, step):
    state = State(path, (path,), (time,), time, ((path, time),), (path,), step)
    assert parse_state(serialize_state(state)) == state


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_saved_by_an_editor_reads_the_same(mark, encoding, newline):
    text = serialize_state(STATE).decode().replace("\\303\\251", "é").replace("\n", newline)
    assert parse_state(mark + text.encode(encoding)) == STATE


def test_all_of_the_text_format_is_read():
    text = b"""all_model_checkpoint_paths: ["a", 'b' "c"], model_checkpoint_path: "x"; # first
        model_checkpoint_path:\n"\\303\\251" all_model_checkpoint_timestamps: [1f, 2e0]
        last_preserved_timestamp: nan"""
    assert parse_state(text) == State("é", ("a", "bc"), (1.0, 2.0))


def test_the_size_stays_the_same_as_steps_come_and_go():
    assert len(serialize_state(State("m-1"))) == len(serialize_state(STATE)) == 4096


def test_a_run_of_ten_thousand_steps_with_absolute_paths_fits():
    paths = tuple(f"gs://bucket/{'x' * 200}/model.ckpt-{step}" for step in range(10_000))
    retiring = tuple((f"model.ckpt-{step}", 1.7e9 + 1 / 3) for step in range(10_000))
    state = State(paths[-1], paths, (1.7e9 + 1 / 3,) * 10_000, retiring=retiring)
    assert parse_state(serialize_state(state)) == state


def test_no_truncation_names_another_step_or_orders_a_deletion():
    data = serialize_state(STATE).rstrip()
    for size in range(len(data)):
        with contextlib.suppress(FormatError):
            state = parse_state(data[:size])
            assert (state.latest, state.retiring, state.discarding) == (STATE.latest, (), ())


@pytest.mark.parametrize(
    "data",
    [
        b"",
        bytes(100),
        b"<html>502</html>",
        b"model_checkpoint_path: m-1",
        b'model_checkpoint_path: "\xff"',
        LATEST + b'colour: "red"',
    ],
)
def test_garbage_is_refused(data):
    with pytest.raises(FormatError):
        parse_state(data)


@pytest.mark.parametrize(("filler", "count"), [(b" ", MAX_STATE_BYTES), (b"#\n", 250_000)])
def test_an_oversized_file_is_refused_with_the_limit(filler, count):
    with pytest.raises(FormatError, match="over the limit of"):
        parse_state(LATEST + filler * count)


@pytest.mark.parametrize(
    "ledger",
    [b"{", b"[]", b'{"format": 1}', b"[" * 100_000, b'{"format": ' + b"9" * 10**6 + b"}"],
    ids=["cut", "list", "incomplete", "deep", "huge number"],
)
def test_a_damaged_ledger_orders_nothing(ledger):
    assert parse_state(LATEST + b"# tfckpt: " + ledger) == State("m-1")


def test_a_ledger_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(CheckpointError, match="Upgrade"):
        parse_state(LATEST + b'# tfckpt: {"format": 2}')
