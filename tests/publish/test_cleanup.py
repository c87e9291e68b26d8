"""Retention, and the collection of abandoned parts."""

import pytest

from tests.publish.rig.situations import die_in_commit
from tests.publish.rig.world import Trap, at
from tfckpt_hooks.errors import StoreError, TransientError
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.retention import Retention, SaverRetention
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.folder import FolderStore


def steps_after(job, seconds):
    job.world.clock.sleep(seconds)
    job.publisher.cleaner.retire()
    return job.world.oracle.steps()


def refusing_deletes(prefix, error):
    def gate(operation):
        if operation.kind == "delete" and operation.name.startswith(prefix):
            raise error
        return operation.apply()

    return gate


def test_the_limit_counts_steps_of_earlier_jobs(world):
    world.train(10, 20, keep=3)
    world.train(30, 40, keep=3, host=world.new_host())
    assert world.oracle.steps() == world.oracle.listed() == [20, 30, 40]
    assert world.told("retired") == [10]


def test_a_lowered_limit_takes_effect_at_the_next_commit(world):
    world.train(10, 20, 30, 40)
    job = world.start(keep=2)
    assert steps_after(job, 0) == [10, 20, 30, 40]
    job.save(50)
    assert world.oracle.steps() == [40, 50]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("write_takes", [0, 7200])
def test_a_step_is_deleted_a_grace_after_it_left_the_state_file(world, write_takes, restart):
    def slowly(operation):
        world.clock.sleep(write_takes)
        return operation.apply()

    job = world.train(10, keep=1, grace=600)
    job.gate = Trap(at("write", names.STATE), slowly)
    job.save(20)
    assert world.oracle.listed() == [20]
    assert steps_after(job, 300) == [10, 20]
    if restart:
        job = world.start(keep=1, grace=600)
    assert steps_after(job, 299) == [10, 20]
    assert steps_after(job, 1) == [20]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_the_grace_is_the_same_whatever_the_jobs_clocks_say(world, skew):
    job = world.start(keep=1, grace=600)
    job.clock.time = lambda: world.clock.now + skew
    job.save(10)
    job.save(20)
    job = world.start(keep=1, grace=600)
    job.clock.time = lambda: world.clock.now - skew
    assert (steps_after(job, 599), steps_after(job, 1)) == ([10, 20], [20])


def test_the_grace_can_be_waived(world):
    world.train(10, 20, keep=1, grace=600).publisher.cleaner.retire(waive_grace=True)
    assert world.oracle.steps() == [20]


def test_a_pinned_step_stays_listed_and_does_not_count(world):
    world.bucket.put(names.PINS + "10", b"")
    job = world.train(10, 20, 30, 40, keep=2)
    assert world.oracle.steps() == world.oracle.listed() == [10, 30, 40]
    world.bucket.remove(names.PINS + "10")
    job.save(50)
    assert world.oracle.steps() == [40, 50]


def test_a_pin_during_the_grace_saves_the_step(world):
    job = world.train(10, 20, 30, keep=1, grace=600)
    world.bucket.put(names.PINS + "10", b"")
    assert steps_after(job, 600) == [10, 30]


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_steps_kept_every_n_hours_outlast_restarts_on_any_clock(world, skew):
    new_save = world.host.stage.new_save
    world.host.stage.new_save = lambda *args: new_save(*args)._replace(time=job.clock.time())
    for step in range(1, 8):
        job = world.start()
        job.clock.time = lambda wrong_by=skew * (-1) ** step: world.clock.now + wrong_by
        job.publisher.retention = SaverRetention(1, keep_every=3 * 3600)
        job.save(step)
        world.clock.sleep(3600)
    assert world.oracle.steps() == [4, 7]


@pytest.mark.parametrize("grace", [0, 10**6])
def test_the_first_step_at_or_after_each_multiple_is_kept_across_restarts(world, grace):
    for step in (35, 85, 135, 160, 185, 235, 270, 400, 435, 470):
        job = world.start(grace=grace)
        job.publisher.retention = SaverRetention(1, rules=Retention(keep_every_steps=100))
        job.save(step)
    job.publisher.cleaner.retire(waive_grace=True)
    assert world.oracle.steps() == [135, 235, 400, 470]


def test_steps_found_by_a_rebuilt_state_file_are_never_deleted(world):
    world.train(10, 20, 30)
    world.spoil_state(None)
    world.train(40, 50, keep=1)
    assert world.oracle.steps() == [10, 20, 50]


@pytest.mark.parametrize("error", [StoreError("held", 403), TransientError("unavailable", 503)])
def test_a_failed_delete_warns_and_is_tried_again(world, caplog, error):
    job = world.train(10, 20, 30, keep=1, gate=refusing_deletes("model.ckpt-10.data", error))
    assert "model.ckpt-10 is not deleted yet" in caplog.text
    assert world.oracle.latest() == 30
    job.gate = Trap()
    assert steps_after(job, 60) == [30]


def test_a_hold_on_one_step_does_not_keep_the_others(world):
    gate = refusing_deletes("model.ckpt-10.", StoreError("held", 403))
    assert steps_after(world.train(10, 20, 30, keep=1, gate=gate), 60) == [10, 30]


def test_a_restart_finishes_a_deletion(world):
    world.train(10, 20, keep=1, gate=refusing_deletes("model.ckpt-10.meta", StoreError("held")))
    assert steps_after(world.start(keep=1), 0) == [20]


def test_deleting_step_10_touches_nothing_else(world):
    others = [
        "input.ckpt-10.index",
        "input.ckpt-10.data-00000-of-00001",
        "checkpoint_input",
        "model.ckpt-10.index.bak",
        "model.ckpt-10.notes/model.ckpt-10.index",
        "best/model.ckpt-10.index",
        "my-model.ckpt-10.index",
    ]
    for name in others:
        world.bucket.put(name, b"theirs")
    job = world.train(10, 100, 101, keep=2)
    assert not world.bucket.stat("model.ckpt-10.index")
    assert world.oracle.whole(100) and world.oracle.whole(101)
    job.recover()
    assert all(world.bucket.data[name] == b"theirs" for name in others)


def test_a_run_whose_name_begins_with_ours_is_untouched(world, tmp_path):
    neighbour = tmp_path / "run1-old"
    files = [neighbour / "model.ckpt-10.index", neighbour / names.PARTS / "10-ab/index.0-1"]
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"theirs")
    store = FolderStore(tmp_path / "run1", Clock())
    job = world.start(keep=1, wrap=lambda _: store)
    for step in (10, 20):
        job.publisher.publish(job.stage(step))
    job.publisher.collect_parts()
    job.publisher.cleaner.retire()
    assert [path.name for path in tmp_path.glob("run1/*.index")] == ["model.ckpt-20.index"]
    assert [path.read_bytes() for path in files] == [b"theirs"] * 2


def test_a_lost_hosts_parts_are_collected(world):
    die_in_commit(world, 10, at("compose"), host=world.new_host(), remote=[0])
    world.bucket.put(names.TEMP + "leftover", b"")
    world.start()
    assert world.bucket.names() == [names.OWNER]


def test_parts_of_a_step_that_is_still_staged_are_not_collected(world):
    job = world.start()
    job.stage(10, early=True, remote=[0])
    parts = world.bucket.names(names.PARTS)
    job.publisher.collect_parts()
    assert parts and world.bucket.names(names.PARTS) == parts


def test_parts_that_cannot_be_deleted_only_warn(world, caplog):
    world.bucket.put(names.PARTS + "5-ab/index.0-1", b"x")
    world.train(10, gate=refusing_deletes(names.PARTS, StoreError("held", 403)))
    assert world.oracle.latest() == 10
    assert "Leftover parts are not deleted yet" in caplog.text


def test_held_steps_are_tried_once_at_the_end_however_long_that_takes(world):
    job = world.train(*range(70), keep=1, grace=10**6)
    for name in world.bucket.names("model.ckpt"):
        world.bucket.infos[name] = world.bucket.infos[name]._replace(held=True)
    began = world.clock.now

    def slowly(operation):
        world.clock.sleep(5)
        assert world.clock.now < began + 1000
        return operation.apply()

    job.gate = slowly
    job.publisher.cleaner.retire(waive_grace=True)
    assert len(world.oracle.steps()) == 70
