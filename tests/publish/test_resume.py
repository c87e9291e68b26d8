"""Which step a restart goes on from, as judged from the bucket."""

import pytest

from tests.publish.rig.scheduler import EPOCH
from tests.publish.rig.situations import die_in_commit, stock_state
from tests.publish.rig.world import Job, at
from tfckpt_hooks.errors import CheckpointError, NotFound, TransientError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import MAX_STATE_BYTES
from tfckpt_hooks.run.reader import RunReader

_PRETRAINED = "gs://models/base/model.ckpt-1000"
_SEED = f'model_checkpoint_path: "{_PRETRAINED}"\n'.encode()


def set_aside(world):
    found = world.bucket.names(names.ASIDE)
    return {name.rpartition("/")[2]: world.bucket.data[name] for name in found}


def down_until(world, time):
    def gate(operation):
        if world.clock.now < time and not operation.on_disk:
            raise TransientError("unavailable", 503)
        return operation.apply()

    return gate


def test_an_empty_folder_starts_afresh(world):
    assert world.start().resume[:2] == (None, None)


def test_a_restart_of_a_sound_run_changes_only_the_owner(world):
    world.train(10, 20)
    before = dict(world.bucket.infos)
    assert world.start().resume[:2] == ("gs://bucket/run1/model.ckpt-20", 20)
    assert [n for n, info in world.bucket.infos.items() if before.get(n) != info] == [names.OWNER]


def test_a_restart_waits_for_a_bucket_that_is_down(world):
    world.train(10)
    assert world.start(gate=down_until(world, EPOCH + 5 * 3600)).resume.step == 10


def test_a_bucket_that_stays_down_is_an_error_at_the_deadline(world):
    world.train(10)
    with pytest.raises(CheckpointError, match="gave up"):
        world.start(gate=down_until(world, EPOCH + 7 * 3600))
    assert world.clock.now == pytest.approx(EPOCH + 6 * 3600, abs=1)


@pytest.mark.parametrize(
    "content",
    [None, b"", b'model_checkpoint_path: "mo', b"\xff\xfe\x00", "oversized", stock_state(99)],
    ids=["missing", "empty", "cut", "binary", "oversized", "absent step"],
)
def test_a_bad_state_file_gives_the_newest_whole_step_and_a_warning(world, caplog, content):
    world.train(10, 20)
    world.spoil_state(b" " * (MAX_STATE_BYTES + 1) if content == "oversized" else content)
    assert world.start().resume.step == world.oracle.latest() == 20
    assert "DOES NOT NAME THE NEWEST WHOLE CHECKPOINT" in caplog.text


def test_a_garbled_state_file_is_kept(world):
    world.train(10)
    world.spoil_state(b"rubbish")
    world.start()
    assert set_aside(world) == {"checkpoint": b"rubbish"}


def test_a_state_file_garbled_in_mid_run_loses_no_history(world):
    job = world.train(10, 20)
    world.spoil_state(b"rubbish")
    job.save(30)
    assert world.oracle.listed() == [10, 20, 30]


def test_a_state_file_that_can_never_be_read_is_not_waited_for(world, monkeypatch):
    def read(info, start, end):
        raise NotFound("gone")

    world.train(10)
    monkeypatch.setattr(world.bucket, "read", read)
    with pytest.raises(CheckpointError):
        RunReader(world.bucket).read_state()


@pytest.mark.parametrize("how", ["flip", "cut", "delete"])
@pytest.mark.parametrize("suffix", ["index", "data-00001-of-00002"])
def test_a_damaged_step_is_set_aside_and_never_deleted(world, suffix, how):
    world.train(10, 20)
    world.damage(20, suffix, how)
    files = {f"model.ckpt-20.{s}": data for s, data in world.oracle.files(20).items()}
    job = world.start(keep=1)
    assert job.resume.step == 10
    assert world.told("set_aside") == [20]
    job.save(20)
    job.save(30)
    assert set_aside(world) == files


@pytest.mark.parametrize("state", ["kept", None, b"rubbish"])
def test_a_run_with_no_whole_step_is_an_error_each_time(world, state):
    world.train(10, 20)
    world.damage(10)
    world.damage(20, "index", "delete")
    if state != "kept":
        world.spoil_state(state)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="no whole checkpoint"):
            world.start()
    assert world.oracle.steps() == [10, 20]


@pytest.mark.parametrize("state", [stock_state(10), b"rubbish"])
def test_a_state_file_without_any_step_is_an_error(world, state):
    world.bucket.put(names.STATE, state)
    with pytest.raises(CheckpointError, match="no whole checkpoint"):
        world.start()


def test_a_first_commit_that_never_finished_does_not_block_a_fresh_start(world):
    die_in_commit(world, 10, at("compose", ".index"), host=world.new_host())
    assert world.start().resume[:2] == (None, None)
    assert world.oracle.steps() == []


def test_a_run_that_has_lost_its_state_file_and_every_index_does_not_start_afresh(world):
    world.train(10).save(20)
    world.spoil_state(None)
    for step in (10, 20):
        world.damage(step, "index", "delete")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="no whole checkpoint"):
            world.start(host=world.new_host())
    assert (world.oracle.steps(), set_aside(world)) == ([10, 20], {})


def test_a_stock_runs_unlisted_steps_and_temp_folders_stay(world):
    world.write_as_stock(5, 10, 20)
    world.bucket.put(names.STATE, stock_state(10, 20))
    temp = ["model.ckpt-30_temp/", "model.ckpt-30_temp_1f/part-00000-of-00002.index"]
    for name in temp:
        world.bucket.put(name, b"")
    world.train(30, 40, keep=2)
    assert world.oracle.steps() == [5, 30, 40]
    assert world.bucket.names("model.ckpt-30_") == temp


def test_a_whole_step_that_stock_tensorflow_had_not_named_stays_until_it_is_in_the_way(world):
    world.write_as_stock(10, 20)
    world.bucket.put(names.STATE, stock_state(10))
    del world.oracle.committed[20]
    job = world.start()
    assert (job.resume.step, world.oracle.steps()) == (10, [10, 20])
    theirs = {f"model.ckpt-20.{s}": data for s, data in world.oracle.files(20).items()}
    job.save(20)
    assert set_aside(world) == theirs


def test_a_state_file_may_seed_a_run_from_a_checkpoint_elsewhere(world):
    world.bucket.put(names.STATE, _SEED)
    job = world.start(keep=1)
    assert job.resume[:2] == (_PRETRAINED, None)
    assert world.bucket.data[names.STATE] == _SEED
    job.save(10)
    assert world.oracle.listed() == [10]
    assert world.oracle.state().retiring == ()


def test_a_seed_outlasts_a_host_lost_in_the_first_commit(world):
    world.bucket.put(names.STATE, _SEED)
    die_in_commit(world, 1010, at("compose", ".index"), host=world.new_host())
    assert world.start().resume[:2] == (_PRETRAINED, None)
    assert world.oracle.steps() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_copied_run_stops_pointing_at_its_original(world, encoding, newline):
    world.write_as_stock(10, 20)
    text = stock_state(10, 20, folder="gs://bucket/original/").decode()
    world.bucket.put(names.STATE, text.replace("\n", newline).encode(encoding))
    job = world.start(keep=1)
    assert job.resume.path == "gs://bucket/run1/model.ckpt-20"
    assert world.bucket.data[names.STATE].startswith(b'model_checkpoint_path: "model.ckpt-20"\n')
    job.save(30)
    assert b"original" not in world.bucket.data[names.STATE]
    assert world.oracle.steps() == [30]


def test_a_broken_copy_does_not_fall_back_on_its_original(world):
    world.write_as_stock(10)
    world.bucket.put(names.STATE, stock_state(10, folder="gs://bucket/original/"))
    world.damage(10, "index", "delete")
    with pytest.raises(CheckpointError, match="no whole checkpoint"):
        world.start()


def test_editing_the_first_line_rolls_the_run_back(world):
    world.train(10, 20, 30)
    world.roll_back_by_hand(10)
    job = world.start()
    assert job.resume.step == 10
    assert world.oracle.steps() == [10]
    assert len(set_aside(world)) == 8
    job.save(20)
    assert world.start().resume.step == 20


def test_a_committed_step_cannot_be_saved_over(world):
    job = world.train(10)
    with pytest.raises(CheckpointError, match="at step 10 already"):
        job.save(10)


def test_a_rebuilt_session_recovers_without_taking_ownership_again(world):
    job = Job(world)
    job.open()
    job.save(10)
    owner = world.bucket.stat(names.OWNER)
    job.recover()
    assert (job.resume.step, world.bucket.stat(names.OWNER)) == (10, owner)


def test_a_rollback_by_hand_holds_though_the_last_listed_step_has_lost_a_file(world):
    world.train(10, 20, 30)
    world.damage(30, how="delete")
    world.roll_back_by_hand(10)
    assert (world.start().resume.step, world.oracle.steps()) == (10, [10])
