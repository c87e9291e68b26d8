"""`fixtures/format-1` is a run and its stage as the first release left them. Never remake it."""

from pathlib import Path

import pytest

from tests.publish.rig.world import Trap
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import parse_state
from tfckpt_hooks.stage.stage import Stage

_FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


def files_under(folder):
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def old_run(world):
    """Step 10 is retiring, 20 is committed, and 30 is staged with a worker's shard and one part."""
    for name, data in files_under(_FIXTURE / "run").items():
        world.bucket.put(name, data)
    for name, data in files_under(_FIXTURE / "stage").items():
        world.host.disk.make_folder((world.host.stage.folder / name).parent)
        world.host.disk.write(world.host.stage.folder / name, [data])
    for step in (10, 20, 30):
        world.new_version(step)
    next(world.numbers)  # The fixture's job drew its ids from this seed.
    return world


def test_a_run_and_stage_of_format_1_are_resumed(old_run):
    (part,) = (name for name in old_run.bucket.names(names.PARTS) if name.endswith(".0-16"))
    gate = Trap()
    job = old_run.start(gate=gate)
    assert job.resume.step == 30
    assert part not in [operation.name for operation in gate.seen if operation.kind == "write"]
    job.publisher.cleaner.retire()
    assert old_run.oracle.steps() == [20, 30]


def test_a_stage_of_format_1_is_read_without_the_bucket(old_run):
    stage = Stage(_FIXTURE / "stage", old_run.host.disk)
    assert stage.parent().step == 20
    assert [staged.save.prefix for staged in stage.sealed_steps()] == ["model.ckpt-30"]


def test_every_field_of_a_format_1_ledger_is_read():
    state = parse_state((_FIXTURE / "state-in-mid-rollback").read_bytes())
    assert state.retiring == (("model.ckpt-10", 1600000000.0),)
    assert (state.discarding, state.keep_through) == (("model.ckpt-30",), 5)


@pytest.mark.parametrize("record", [names.OWNER, names.STATE, "parent.json", "manifest.json"])
def test_a_newer_format_is_refused_and_left_alone(old_run, record):
    def newer(data):
        assert b'"format": 1' in data
        return data.replace(b'"format": 1', b'"format": 2')

    bucket, stage = old_run.bucket, old_run.host.stage.folder
    if record in bucket.data:
        bucket.put(record, newer(bucket.data[record]))
    else:
        (path,) = stage.rglob(record)
        path.write_bytes(newer(path.read_bytes()))
    before = dict(bucket.data), files_under(stage)
    with pytest.raises(CheckpointError, match="newer tfckpt-hooks"):
        old_run.start()
    if record != names.OWNER:
        before[0][names.OWNER] = bucket.data[names.OWNER]
    assert (bucket.data, files_under(stage)) == before


@pytest.mark.parametrize("garbage", [b"", b"[]", b'{"format": "x"}', b"[" * 60000], ids=range(4))
def test_a_garbled_owner_record_does_not_block_a_restart(old_run, garbage):
    old_run.bucket.put(names.OWNER, garbage)
    assert old_run.start().resume.step == 30
