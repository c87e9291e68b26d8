"""What a restart does with the steps that a dead job left in the stage."""

import itertools
import shutil

import pytest

from tests.publish.rig.situations import die_in_commit
from tests.publish.rig.world import Killed, Trap, at
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names


def nth(number, matches):
    counter = itertools.count(1)
    return lambda operation: matches(operation) and next(counter) == number


def in_parts(count):
    return {"shard_count": 1, "shard_size": 128 * count, "part_size": 128}


def is_data_part(operation):
    return operation.kind == "write" and "/data-" in operation.name


def data_parts_sent_by_restart(world):
    gate = Trap()
    assert world.start(gate=gate).resume.step == 10
    assert world.oracle.whole(10)
    return sum(map(is_data_part, gate.seen))


def test_staged_steps_are_committed_newest_first(world):
    job = world.start()
    for step in (9, 10, 100):
        job.stage(step)
    assert world.start().resume.step == 100
    assert world.told("committed") == [100, 9, 10]
    assert world.host.stage.step_folders() == []


@pytest.mark.parametrize("parts, sent", [(4, 0), (4, 3), (70, 40), (1100, 1099)])
def test_a_restart_sends_only_the_parts_that_were_not_up(world, parts, sent):
    die_in_commit(world, 10, nth(sent + 1, is_data_part), **in_parts(parts))
    assert data_parts_sent_by_restart(world) == parts - sent


@pytest.mark.parametrize("consumes", [True, False])
@pytest.mark.parametrize("composes", range(6))
def test_a_restart_sends_nothing_once_parts_are_being_joined(world, composes, consumes):
    world.bucket.consumes = consumes
    die_in_commit(world, 10, nth(composes + 1, at("compose")), **in_parts(70))
    assert data_parts_sent_by_restart(world) == 0


def test_a_part_with_the_wrong_bytes_is_sent_again(world):
    die_in_commit(world, 10, at("compose"))
    world.bucket.put(world.bucket.names(names.PARTS)[1], b"x" * 24)
    assert data_parts_sent_by_restart(world) == 1


def test_no_final_name_appears_until_every_part_is_up(world):
    gate = Trap()
    world.train(10, gate=gate)
    changes = [o.name for o in gate.seen if o.kind in ("write", "compose")]
    final = [name for name in changes if not name.startswith(names.OURS)]
    assert changes[-len(final) :] == final
    assert final[-2:] == ["model.ckpt-10.index", names.STATE]


def test_a_step_that_was_never_sealed_is_reported_lost(world):
    world.train(10)
    die_in_commit(world, 20, at("disk-write", "index"), early=True)
    assert world.start().resume.step == 10
    assert world.told("lost") == [20]
    assert world.host.stage.step_folders() == world.bucket.names(names.PARTS) == []


@pytest.mark.parametrize(
    "name, tear",
    [
        ("data-00000-of-00002", lambda data: data[:-1]),
        ("data-00001-of-00002", lambda data: bytes(len(data))),
        ("index", lambda data: None),
    ],
)
def test_a_torn_step_is_set_aside_and_later_ones_are_published(world, name, tear):
    job = world.train(10)
    folder = job.stage(20).save.folder
    job.stage(30)
    torn = tear((folder / name).read_bytes())
    world.host.disk.remove(folder / name)
    if torn is not None:
        world.host.disk.write(folder / name, [torn])
    world.start()
    assert world.oracle.steps() == [10, 30]
    assert (world.told("set_aside"), world.host.aside()) == ([20], [folder.name])


def test_a_staged_file_that_changes_before_its_upload_is_not_published(world):
    job = world.train(10)
    (job.stage(20).save.folder / "data-00000-of-00002").write_bytes(bytes(24))
    job.commit_next()
    assert (world.oracle.steps(), world.told("lost"), len(world.host.aside())) == ([10], [20], 1)
    (job.stage(30).save.folder / "data-00000-of-00002").write_bytes(bytes(24))
    with pytest.raises(CheckpointError, match="and so was the one before it"):
        job.commit_next()


@pytest.mark.parametrize("survivors", [(), (names.OURS,)])
def test_the_stage_of_a_wiped_run_is_not_published(world, survivors):
    folder = world.train(10).stage(20).save.folder
    world.wipe(but=survivors)
    assert world.start().resume[:2] == (None, None)
    assert world.host.aside() == [folder.name]


def test_the_stage_of_a_run_that_was_wiped_and_trained_again_is_not_published(world):
    world.train(10).stage(20)
    world.wipe(but=names.OURS)
    world.train(10, host=world.new_host())
    assert world.start().resume.step == 10


def test_the_stage_of_a_run_that_has_moved_on_is_not_published(world):
    folder = world.train(10).stage(30).save.folder
    world.train(20, host=world.new_host())
    assert world.start().resume.step == 20
    assert world.host.aside() == [folder.name]


def test_a_stage_does_not_undo_a_rollback_to_its_own_parent(world):
    world.train(10).stage(40)
    other = world.new_host()
    world.train(20, host=other)
    world.roll_back_by_hand(10)
    world.start(host=other)
    assert world.start().resume.step == 10


def test_a_stage_is_published_if_another_job_came_and_committed_nothing(world):
    world.train(10).stage(20)
    world.start(host=world.new_host())
    assert world.start().resume.step == 20


def test_a_staged_step_is_published_though_the_one_before_is_gone(world):
    world.train(10, 20).stage(30)
    world.delete_step(20)
    world.start()
    assert world.oracle.listed() == [10, 30]


def test_a_step_damaged_before_it_left_the_stage_is_mended_from_there(world):
    world.train(10)
    die_in_commit(world, 20, at("disk-rename", "manifest.json"))
    world.damage(20)
    assert world.start().resume.step == 20
    assert world.oracle.whole(20)


def test_setting_aside_keeps_what_had_that_name_before(world):
    world.start()
    stage = world.host.stage
    for content in (b"first", b"second"):
        stage.disk.write(stage.side / "events", [content])
        stage.set_aside(stage.side / "events")
    kept = sorted(path.read_bytes() for path in stage.folder.glob("aside/*"))
    assert kept == [b"first", b"second"]


def test_shards_that_workers_wrote_are_committed_without_being_sent(world):
    world.start().stage(10, remote=[0, 1])
    assert data_parts_sent_by_restart(world) == 0
    assert world.bucket.names(names.PARTS) == []


@pytest.mark.parametrize("replacement", [None, b"other bytes"])
def test_a_step_whose_workers_shard_is_gone_is_not_published(world, replacement):
    world.train(10).stage(20, remote=[1])
    (shard,) = world.bucket.names(names.PARTS)
    world.bucket.remove(shard)
    if replacement:
        world.bucket.put(shard, replacement)
    assert world.start().resume.step == 10
    assert world.told("set_aside") == [20]


def test_a_shard_deleted_during_recovery_costs_only_its_step(world):
    def delete_shard(operation):
        world.bucket.remove(shard)
        return operation.apply()

    world.train(10).stage(20, remote=[1])
    (shard,) = world.bucket.names(names.PARTS)
    assert world.start(gate=Trap(at("list", "model.ckpt-20."), delete_shard)).resume.step == 10
    assert world.told("set_aside") == [20]


def test_a_step_that_recovery_has_begun_to_commit_outlasts_a_power_cut(world):
    def syncs_manifest(operation):
        return operation.kind == "disk-sync" and any(world.host.stage.steps.glob("*/manifest.json"))

    die_in_commit(world, 10, syncs_manifest)
    with pytest.raises(Killed):
        world.start(gate=Trap(at("compose", ".index")))
    world.host.disk.cut_power()
    assert world.start().resume.step == 10


@pytest.mark.parametrize("same_host", [True, False])
@pytest.mark.parametrize(
    "last_request", [at("write", names.STATE), at("disk-rename", "manifest.json")]
)
def test_a_death_in_a_first_commit_from_the_stage_strands_no_older_files(
    world, last_request, same_host
):
    world.start().stage(20)
    die_in_commit(world, 10, at("compose", ".index"), host=world.new_host())
    with pytest.raises(Killed):
        world.start(gate=Trap(last_request))
    assert world.start(host=None if same_host else world.new_host()).resume.step == 20
    assert world.oracle.steps() == [20]
    assert world.told("set_aside") == [10]


def test_the_last_sign_of_a_run_stays_until_a_staged_step_is_committed(world):
    world.train(10).stage(20)
    world.damage(10)
    world.spoil_state(None)
    with pytest.raises(Killed):
        world.start(gate=Trap(at("compose", "-20.index")))
    with pytest.raises(CheckpointError, match="no whole checkpoint"):
        world.start(host=world.new_host())
    assert world.start().resume.step == 20
    assert world.oracle.steps() == [20]


def test_a_deleted_stage_costs_only_what_it_held(world):
    world.train(10).stage(20, early=True)
    shutil.rmtree(world.host.stage.folder)
    assert world.start().resume.step == 10
    assert world.bucket.names(names.PARTS) == []
