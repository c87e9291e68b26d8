"""A stage with room for two checkpoints. Each takes 2 s to stage, and 100 s to upload."""

import pytest

from tests.threads.gates import down, slow
from tfckpt_hooks import CheckpointError, RetryPolicy
from tfckpt_hooks.formats.state import UnscheduledSave

ROOM_FOR_TWO = 6000


def save_every_ten_seconds(job, steps):
    for step in steps:
        job.run_until(10 * step)
        job.save(step)


def test_with_wait_a_full_stage_pauses_training_until_a_commit(world, start):
    job = start(max_bytes=ROOM_FOR_TWO, gate=slow(world, 100))
    save_every_ten_seconds(job, range(4))
    assert job.told("snapshot")[-1] == (104, "snapshot", 3)
    job.wait()
    assert job.told("committed") == [(102 + 100 * step, "committed", step) for step in range(4)]


def test_with_drop_oldest_it_gives_up_unsent_steps_and_never_pauses(world, start):
    job = start(max_bytes=ROOM_FOR_TWO, when_full="drop_oldest", gate=slow(world, 100))
    save_every_ten_seconds(job, range(4))
    job.wait()
    assert job.told("dropped", "committed") == [
        (20, "dropped", 1),
        (30, "dropped", 2),
        (102, "committed", 0),
        (202, "committed", 3),
    ]


def test_the_wait_for_room_ends_with_the_deadline_and_loses_no_staged_step(world, start):
    job = start(max_bytes=ROOM_FOR_TWO, retry=RetryPolicy(deadline=300))
    job.gate = down(world, 10**6)
    with pytest.raises(CheckpointError, match="gave up after"):
        save_every_ten_seconds(job, range(4))
    assert job.now == 302
    assert [staged.save.step for staged in world.host.stage.sealed_steps()] == [0, 1]


@pytest.mark.parametrize(("room", "timed"), [(3500, []), (ROOM_FOR_TWO, [1]), (9000, [1, 4])])
def test_in_an_outage_timed_steps_leave_room_for_a_regular_one(world, start, room, timed):
    job = start(max_bytes=room)
    job.gate, job.saver.unscheduled = down(world, 1000), UnscheduledSave(0, timed=True)
    for step in (1, 2, 3, 4):
        if job.queue.has_room_to_spare(2500):
            job.save(step)
        job.run_until(100 * step)
    assert [staged.save.step for staged in job.queue.steps] == timed
    job.saver.unscheduled = None
    job.save(5)
    job.run_until(403)
    assert job.told("staged")[-1] == (402, "staged", 5)
