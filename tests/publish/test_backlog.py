"""What `when_full="drop_oldest"` gives up."""

import pytest

from tfckpt_hooks.stage.queue import StageQueue


@pytest.mark.parametrize(
    ("steps_needed", "to_follow", "dropped"),
    [(1, 0, [2]), (3, 0, [2, 3, 4]), (4, 0, []), (1, 3, [])],
)
def test_steps_are_dropped_only_if_that_makes_the_room(world, steps_needed, to_follow, dropped):
    job = world.start()
    staged = [job.stage(step) for step in (1, 2, 3, 4)]
    size, full = min(one.local_size for one in staged), job.backlog.staged_bytes
    backlog = StageQueue(world.host.stage, job.connection, full, "drop_oldest")
    for one in staged:
        backlog.add(one)
    assert backlog.try_reserve(steps_needed * size, to_follow * size) == bool(dropped)
    assert world.told("dropped") == dropped
    assert [one.save.step for one in staged if not one.save.folder.exists()] == dropped
