"""A follower beside a job, in virtual time. Staging takes 2 s, and it looks every 5 s."""

import pytest

from tests.publish.rig.memory_store import Wire
from tests.publish.rig.scheduler import ProcessClock
from tests.publish.rig.world import connect
from tests.threads.gates import down
from tfckpt_hooks import CheckpointError, Retention, RetryPolicy, open_run
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.operations.follow import follow
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.run.reader import RunReader


def follower(world, timeout, gate=lambda operation: operation.apply()):
    world.oracle.unjudged = (names.HOLDS,)
    retry = RetryPolicy(deadline=20, max_delay=1)
    connection = connect(world, Wire(world.bucket, gate), ProcessClock(world.clock), retry)
    return follow(connection, RunReader(connection.store), timeout), connection.clock


def saving(job, times):
    def save():
        for step, time in times.items():
            job.run_until(time)
            job.save(step)

    job.world.clock.spawn(save)


def test_it_yields_the_latest_and_then_each_new_one_until_the_timeout(world, start):
    job = start()
    saving(job, {1: 0, 2: 5, 3: 20, 4: 22, 5: 50})
    job.run_until(10)
    seen = [(job.now, checkpoint.step) for checkpoint in follower(world, 60)[0]]
    assert (seen, job.now) == ([(10, 2), (25, 3), (25, 4), (55, 5)], 115)
    assert world.bucket.names(names.HOLDS) == []


@pytest.mark.parametrize(("state", "ends_at"), [("finished", 25), ("stopped", 125)])
def test_it_ends_after_the_last_checkpoint_of_a_finished_run(world, start, state, ends_at):
    job, beat = start(), records.Heartbeat(state, "vm", 1, 0, step=2)
    saving(job, {1: 0, 2: 20})
    checkpoints = follower(world, 100)[0]
    world.oracle.unjudged += (names.STATUS,)
    last_words = records.serialize_heartbeat(beat)
    world.clock.call_later(23, lambda: world.bucket.put(names.STATUS, last_words))
    assert ([checkpoint.step for checkpoint in checkpoints], job.now) == ([1, 2], ends_at)


def test_it_waits_for_the_first_and_through_an_outage(world, start):
    job = start()
    saving(job, {1: 100})
    assert next(follower(world, 1000, down(world, 300))[0]).step == 1
    with pytest.raises(CheckpointError, match="unavailable"):
        next(follower(world, 100, down(world, 10**6))[0])


@pytest.mark.parametrize("dies", [False, True])
def test_a_checkpoint_in_use_stays_until_it_is_let_go_or_its_follower_dies(world, start, dies):
    job = start(keep=1)
    saving(job, {1: 0, 2: 10})
    checkpoints, clock = follower(world, 10)
    assert next(checkpoints).step == 1
    job.run_until(1000)
    assert world.oracle.steps() == [1, 2]
    clock.cancel() if dies else checkpoints.close()
    job.run_until(1100)
    assert world.oracle.steps() == ([1, 2] if dies else [2])
    job.run_until(1700)
    assert world.oracle.steps() == [2]
    checkpoints.close()


def test_a_slow_follower_gets_each_checkpoint_that_exists_once(world, start):
    job = start()
    job.publisher.retention = SaverRetention(2, rules=Retention(keep_every_steps=10))
    saving(job, {10 * n: 10 * n for n in range(1, 7)})
    seen = []
    for checkpoint in follower(world, 60)[0]:
        seen.append(checkpoint.step)
        world.clock.sleep(100)
    assert seen == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize("late_by", [0, 60])
def test_a_living_readers_hold_outlasts_an_outage(world, start, late_by):
    job, reach = start(keep=1), [lambda operation: operation.apply()]
    saving(job, {1: 0, 2: 10})
    checkpoints, _ = follower(world, 10, lambda operation: reach[0](operation))
    assert next(checkpoints).step == 1
    job.run_until(100)
    job.gate, reach[0] = down(world, 900), down(world, 900 + late_by)
    job.run_until(1400)
    assert world.oracle.steps() == [1, 2]
    checkpoints.close()
    job.run_until(1500)
    assert world.oracle.steps() == [2]


def test_it_says_so_when_the_state_file_points_out_of_the_folder(tmp_path, caplog):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/other/model.ckpt-1"')
    with open_run(tmp_path) as run:
        assert list(run.follow(timeout=0.01)) == []
    assert "names '/other/model.ckpt-1', which is not in that folder" in caplog.text
