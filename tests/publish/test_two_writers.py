import contextlib
import itertools

import pytest

from tests.publish.rig.situations import die_in_commit, stock_state
from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import Job, Killed, Trap, World, at
from tfckpt_hooks.errors import PreconditionFailed, StoreError, WriterConflictError
from tfckpt_hooks.formats import names


def before_operation(point, action):
    def interpose(operation):
        action()
        return operation.apply()

    counter = itertools.count()
    return Trap(lambda operation: not operation.on_disk and next(counter) == point, interpose)


def land(operation):
    with contextlib.suppress(StoreError):
        operation.apply()


def at_every_point(scenario):
    """Calls `scenario(world, point)` until it returns a trap that was never reached."""
    point = 0
    while True:
        with scratch_folder() as folder:
            if not scenario(World(folder), point).sprung:
                return point
        point += 1


@pytest.mark.parametrize("remote", [(), (0,)])
def test_the_newer_job_takes_over_and_the_older_stops(world, remote):
    old = world.train(10)
    old.stage(20, remote=remote)
    world.train(20, host=world.new_host())
    with pytest.raises(WriterConflictError, match=r"Another job \(process \d+"):
        old.commit_next()
    assert world.oracle.whole(20).label == 1
    assert world.bucket.names(names.PARTS) == []


@pytest.mark.parametrize("remote", [(), (0,)], ids=["own part", "worker's shard"])
def test_a_takeover_that_deletes_a_part_in_doubt_is_reported_as_a_takeover(world, remote):
    def land_then_refuse_the_repeat(operation):
        operation.apply()
        world.start(host=world.new_host())
        raise PreconditionFailed(f"{operation.name} has changed", 412)

    old = world.train(10)
    old.gate = Trap(at("write"), land_then_refuse_the_repeat)
    old.stage(20, remote=remote)
    with pytest.raises(WriterConflictError, match="Another job"):
        old.commit_next()
    assert old.gate.sprung.name.startswith(names.PARTS)
    assert world.start().resume.step == 20


def test_a_replaced_job_does_not_take_the_run_back(world):
    old = world.train(10)
    new = world.start(host=world.new_host())
    with pytest.raises(WriterConflictError):
        old.recover()
    new.save(20)


def test_a_replaced_job_deletes_nothing(world):
    old = world.train(10, 20, keep=1, grace=600)
    world.start(host=world.new_host()).stage(30, early=True)
    before = world.bucket.names()
    with pytest.raises(WriterConflictError):
        old.publisher.cleaner.retire(waive_grace=True)
    with pytest.raises(WriterConflictError):
        old.publisher.collect_parts()
    assert world.bucket.names() == before


def test_a_job_whose_run_is_wiped_stops(world):
    job = world.train(10)
    world.wipe()
    with pytest.raises(WriterConflictError, match="wiped"):
        job.save(20)


def test_a_job_stops_when_stock_tensorflow_overtakes_it(world):
    job = world.train(10)
    world.write_as_stock(20)
    world.bucket.put(names.STATE, stock_state(10, 20))
    with pytest.raises(WriterConflictError, match="did not write"):
        job.save(20)


def test_a_stock_save_just_ahead_of_the_state_write_is_not_undone(world):
    def overtake(operation):
        world.write_as_stock(30)
        world.bucket.put(names.STATE, stock_state(10, 30))
        return operation.apply()

    job = world.train(10)
    job.gate = Trap(at("write", names.STATE), overtake)
    with pytest.raises(WriterConflictError, match="did not write"):
        job.save(20)
    assert world.oracle.latest() == 30


def test_parts_sent_after_a_takeover_get_no_final_name(world):
    def take_over(operation):
        world.start(host=world.new_host())
        return operation.apply()

    old = world.train(10)
    old.gate = Trap(at("write"), take_over)
    with pytest.raises(WriterConflictError, match="Another job"):
        old.save(20)
    assert not world.bucket.names("model.ckpt-20")


@pytest.mark.parametrize("new_steps", [0, 1, 2])
def test_a_takeover_at_any_request_of_a_commit_mixes_nothing(new_steps):
    def scenario(world, point):
        def take_over():
            new.open()
            for number in range(1, new_steps + 1):
                new.save(new.resume.step + 10 * number)

        old, new = world.train(10, keep=1), Job(world, world.new_host(), keep=1)
        old.stage(20, remote=[0])
        old.gate = before_operation(point, take_over)
        with contextlib.suppress(WriterConflictError):
            old.commit_next()
        if old.gate.sprung:
            new.save(100)
            assert world.oracle.steps() == [100]
        return old.gate

    assert at_every_point(scenario) > 20


@pytest.mark.parametrize("same_host", [True, False])
@pytest.mark.parametrize(
    "last_request",
    [
        at("compose", "-20.data-00000-of-00002"),
        at("compose", "-20.index"),
        at("write", "checkpoint"),
    ],
    ids=["data", "index", "state"],
)
def test_a_dead_jobs_last_request_may_land_at_any_time(last_request, same_host):
    def scenario(world, point):
        world.train(10)
        late = die_in_commit(world, 20, last_request, remote=[0]).gate.sprung
        gate = before_operation(point, lambda: land(late))
        job = world.start(host=None if same_host else world.new_host(), gate=gate)
        job.save(job.resume.step + 10)
        assert world.oracle.steps() == world.oracle.listed()
        return gate

    assert at_every_point(scenario) > 30


def test_a_late_state_write_cannot_name_a_step_that_was_set_aside(world):
    world.train(10)
    late = die_in_commit(world, 20, at("write", names.STATE)).gate.sprung
    world.damage(20)
    world.start(host=world.new_host())
    land(late)
    assert world.oracle.latest() == 10


def test_a_late_delete_misses_the_step_that_the_run_fell_back_on(world):
    job = world.train(10, 20, keep=1, grace=600)
    deletes = []
    job.gate = lambda o: deletes.append(o) if o.kind == "delete" else o.apply()
    job.publisher.cleaner.retire(waive_grace=True)
    world.damage(20)
    assert world.start().resume.step == 10
    for delete in deletes:
        land(delete)
    assert len(deletes) == 4 and world.oracle.whole(10)


def test_a_late_move_misses_a_file_that_a_restart_has_reused(world):
    world.train(10)
    die_in_commit(world, 20, at("compose", "-20.index"))
    rival = Trap(at("compose", "-20.meta"))
    with pytest.raises(Killed):
        world.start(host=world.new_host(), gate=rival)
    assert rival.sprung.name.startswith(names.ASIDE)
    world.start()
    land(rival.sprung)
    assert world.oracle.whole(20)
