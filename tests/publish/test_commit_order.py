"""The newest step first, and what becomes of the others."""

import pytest

from tests.publish.rig.situations import die_in_commit
from tests.publish.rig.world import Killed, Trap, at
from tfckpt_hooks.errors import CheckpointError, Forbidden
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.queue import CommitOrder
from tfckpt_hooks.storage.health import BucketHealth


def hurried_with(world, steps, **options):
    job = world.train(0, **options)
    for step in steps:
        world.clock.sleep(3600)
        job.stage(step)
    job.clock.hurried = True
    return job


def drain(job):
    while job.queue:
        job.commit_next()


@pytest.mark.parametrize(
    ("history", "first"),
    [
        ("1 2 3", 1),
        ("1 x x x 2 3", 3),
        ("1 2 x x x . 3", 2),
        ("1 2 3 . x x x", 1),
        ("1 x . 2 x x . 3 x", 1),
    ],
)
def test_a_step_jumps_the_queue_only_if_nothing_has_moved_since_it_came(history, first):
    bucket = BucketHealth(Clock())
    order = CommitOrder(bucket)
    for event in history.split():
        if event == "x":
            bucket.note_retry(TimeoutError())
            order.note_failure()
        elif event == ".":
            bucket.note_upload()
        else:
            order.note_staged(int(event))
    assert order.next([1, 2, 3], 0, hurried=False) == first


@pytest.mark.parametrize(
    ("keep", "told", "kept"), [(0, [0, 4, 1, 2, 3], [0, 1, 2, 3, 4]), (2, [0, 4, 3], [3, 4])]
)
def test_older_steps_follow_unless_retention_would_drop_them(world, keep, told, kept):
    drain(hurried_with(world, [1, 2, 3, 4], keep=keep))
    assert (world.told("committed"), world.oracle.listed(), world.oracle.steps()) == (
        told,
        kept,
        kept,
    )


@pytest.mark.parametrize("hurried", [False, True])
def test_the_same_steps_are_kept_every_n_hours_in_either_order(world, hurried):
    job = hurried_with(world, range(1, 9))
    job.clock.hurried, job.publisher.retention = hurried, SaverRetention(1, keep_every=3 * 3600)
    drain(job)
    assert world.oracle.steps() == [3, 6, 8]


def test_an_upload_gives_way_to_the_step_that_sigterm_saves(world):
    def sigterm(operation):
        job.stage(2)
        job.clock.hurried = True
        return operation.apply()

    job = world.train(0)
    job.stage(1)
    job.gate = Trap(at("write"), sigterm)
    drain(job)
    assert world.told("committed") == [0, 2, 1]


@pytest.mark.parametrize("same_host", [True, False])
@pytest.mark.parametrize("last", [at("compose", "-1.index"), at("write", names.STATE)])
def test_a_kill_behind_the_newest_step_leaves_no_half_step(world, last, same_host):
    job = hurried_with(world, [1, 2])
    job.commit_next()
    job.gate = Trap(last)
    with pytest.raises(Killed):
        job.commit_next()
    assert world.start(host=None if same_host else world.new_host()).resume.step == 2
    kept = same_host or job.gate.sprung.name == names.STATE
    assert world.oracle.steps() == world.oracle.listed() == ([0, 1, 2] if kept else [0, 2])


@pytest.mark.parametrize("touched", [False, True])
def test_a_commit_cut_short_is_adopted_unless_the_state_file_was_written_since(world, touched):
    world.train(10)
    die_in_commit(world, 20, at("write", names.STATE))
    if touched:
        world.bucket.put(names.STATE, world.bucket.data[names.STATE])
    assert world.start(host=world.new_host()).resume.step == (10 if touched else 20)


@pytest.mark.parametrize(("seconds", "survives"), [(590, True), (700, False)])
def test_a_403_after_a_good_start_is_retried_for_ten_minutes(world, seconds, survives):
    def gate(operation):
        if not operation.on_disk and world.clock.now < until:
            raise Forbidden("no permission", 403)
        return operation.apply()

    job = world.train(10)
    job.gate, until = gate, world.clock.now + seconds
    if survives:
        job.save(20)
    else:
        with pytest.raises(CheckpointError, match="no permission"):
            job.save(20)
    assert world.oracle.latest() == (20 if survives else 10)
