"""A record that is bad or missing costs no whole checkpoint, and one bad read proves nothing."""

import builtins
import errno
import io
import itertools
import json

import pytest

from tests.publish.rig.world import Trap
from tfckpt_hooks.errors import NotFound
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import DT_STRING, serialize_index
from tfckpt_hooks.run.integrity import examine
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.store import ABSENT, Body

_GARBAGE = [None, b"", b"[]", b"[" * 100_000, b'{"format": 1, "run_id": [], "step": "x"}', b"\xff"]


@pytest.mark.parametrize("garbage", _GARBAGE, ids=range(len(_GARBAGE)))
@pytest.mark.parametrize("record", ["parent.json", "manifest.json", names.OWNER])
def test_a_restart_goes_on_from_the_newest_staged_step(world, record, garbage):
    job = world.train(10)
    job.stage(20)
    folder = job.stage(30, remote=[1]).save.folder
    if record == names.OWNER:
        world.bucket.remove(record) if garbage is None else world.bucket.put(record, garbage)
    else:
        path = (folder if record == "manifest.json" else world.host.stage.folder) / record
        world.host.disk.remove(path) if garbage is None else path.write_bytes(garbage)
    assert (world.start().resume.step, world.oracle.listed()) == (30, [10, 20, 30])


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["files"].pop(0),
        lambda record: record["files"][0].update(size=1),
        lambda record: record["files"][0].update(crc="1"),
        lambda record: record["files"][0].update(remote="model.ckpt-10.index"),
        lambda record: record.update(part_size=0),
        lambda record: record.update(prefix="medel.ckpt-20"),
        lambda record: record["files"][-1].update(crc=1),
        lambda record: record.update(id="../.."),
        lambda record: record.update(time=float("nan")),
        lambda record: record.update(step=30, prefix="model.ckpt-30"),
    ],
)
def test_a_manifest_that_lies_is_made_anew_from_the_files(world, change):
    path = world.train(10).stage(20).save.folder / "manifest.json"
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    assert (world.start().resume.step, world.oracle.listed()) == (20, [10, 20])


def test_a_step_is_checked_against_its_index_before_it_is_named(world):
    job = world.train(10)
    staged = job.stage(20)
    with pytest.raises(Exception, match="its manifest lacks data-00000"):
        job.publisher.publish(staged._replace(files=staged.files[1:]))
    assert world.oracle.steps() == [10]


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        ("parent", "step", 11),
        ("parent", "run_id", "0" * 16),
        ("parent", "index_crc", 7),
        ("owner", "run_id", "0" * 16),
    ],
)
def test_one_wrong_value_in_a_record_costs_no_step(world, record, field, value):
    world.train(10).stage(20)
    parent = world.host.stage.folder / "parent.json"
    if record == "owner":
        changed = {**json.loads(world.bucket.data[names.OWNER]), field: value}
        world.bucket.put(names.OWNER, json.dumps(changed).encode())
    else:
        parent.write_text(json.dumps({**json.loads(parent.read_text()), field: value}))
    assert world.start().resume.step == 20


def test_a_step_that_has_lost_every_record_is_kept(world):
    folder = world.train(10).stage(20).save.folder
    for path in (folder / "manifest.json", world.host.stage.folder / "parent.json"):
        world.host.disk.remove(path)
    assert (world.start().resume.step, world.host.aside()) == (10, [folder.name])
    assert "all its records are gone" in world.events[-1].message


@pytest.mark.parametrize("name", ["parent.json", "manifest.json", "index", "data-00000-of-00002"])
def test_one_io_error_in_the_stage_costs_no_step(world, monkeypatch, name):
    world.train(10).stage(20)
    stock, errors = io.open, [OSError(errno.EIO, "Input/output error")]

    def failing_open(path, *arguments, **options):
        if errors and str(path).endswith(name):
            raise errors.pop()
        return stock(path, *arguments, **options)

    for module in (io, builtins):
        monkeypatch.setattr(module, "open", failing_open)
    assert (world.start().resume.step, errors) == (20, [])


def test_a_folder_joins_no_parts_that_it_has_read_badly(tmp_path, monkeypatch):
    store = FolderStore(tmp_path, Clock())
    parts = [store.write(name, Body.of_bytes(b"part"), ABSENT) for name in "ab"]
    monkeypatch.setattr(store, "read", lambda *_: b"pert")
    with pytest.raises(NotFound, match="read differently"):  # Which makes a commit look again.
        store.compose("joined", parts, ABSENT, consume=True)
    assert [info.name for info in store.list("")] == ["a", "b"]


def flipping(positions):
    """A gate that flips a bit in those of its reads."""
    count = itertools.count()

    def gate(operation):
        data = operation.apply()
        if operation.kind == "read" and next(count) in positions:
            return bytes([data[0] ^ 1]) + data[1:]
        return data

    return gate


def test_no_single_bad_read_of_a_restart_costs_a_step(world):
    world.train(10, 20)
    gate = Trap()
    world.start(gate=gate)
    reads = sum(operation.kind == "read" for operation in gate.seen)
    assert reads >= 4
    for position in range(reads):
        assert world.start(gate=flipping({position})).resume.step == 20
    assert world.bucket.names(names.ASIDE) == []


@pytest.mark.parametrize(
    ("flips", "whole", "proven"),
    [
        ([1], True, False),
        ([1, 2], True, False),
        ([1] * 9, False, True),
        (range(1, 9), False, False),
    ],
)
def test_damage_to_strings_is_proven_only_by_two_reads_that_agree(
    world, monkeypatch, flips, whole, proven
):
    pieces, bucket, flips = [], world.bucket, list(flips)
    writer = ShardWriter(pieces.append)
    writer.add_strings(TensorSpec("words", DT_STRING, (1,)), [b"abc"])
    bucket.put("m.data-00000-of-00001", b"".join(pieces))
    bucket.put("m.index", serialize_index(writer.index))
    stock = bucket.read

    def read(info, start, end):
        data = stock(info, start, end)
        return (
            data[:-1] + bytes([data[-1] ^ flips.pop()]) if flips and "data" in info.name else data
        )

    monkeypatch.setattr(bucket, "read", read)
    verdict = examine(bucket, RunReader(bucket).find("m"))
    assert (verdict.whole, bool(verdict.problems)) == (whole, proven)
