"""The input pipeline's files, which are committed and deleted with their step."""

import contextlib
import itertools

import pytest

from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import Killed, Trap, World

_NAMES = ("input.ckpt-", "checkpoint_input")


def companions(step):
    return {f"input.ckpt-{step}.index": b"place %d" % step, "checkpoint_input": b"names %d" % step}


def in_bucket(world):
    return {name: data for name, data in world.bucket.data.items() if name.startswith(_NAMES)}


def test_no_kill_leaves_a_whole_step_without_them():
    for point in itertools.count():
        with scratch_folder() as folder:
            world, counter = World(folder), itertools.count()
            world.oracle.unjudged = _NAMES
            job = world.start()
            job.stage(10, companions=companions(10))
            job.gate = Trap(lambda _: next(counter) == point)  # noqa: B023
            with contextlib.suppress(Killed):
                job.commit_next()
            assert not world.oracle.whole(10) or in_bucket(world) == companions(10)
            assert (world.start().resume.step, in_bucket(world)) == (10, companions(10))
            if not job.gate.sprung:
                break
    assert point > 20


def test_they_are_deleted_with_their_step(world):
    world.oracle.unjudged = _NAMES
    job = world.start(keep=1)
    job.publisher.retention = job.publisher.retention._replace(companions=("input.ckpt",))
    for step in (10, 20):
        job.save(step, companions=companions(step))
    assert in_bucket(world) == companions(20)


@pytest.mark.parametrize(
    "name", ["model.ckpt-10.index", "model.ckpt-20.meta", "checkpoint", "../input.ckpt-20.index"]
)
def test_a_manifest_cannot_make_one_overwrite_weights(world, name):
    manifest = world.train(10).stage(20, companions=companions(20)).save.folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace("input.ckpt-20.index", name))
    (manifest.parent / name).write_bytes(b"place 20")
    world.oracle.unjudged = _NAMES
    world.start()
    assert world.oracle.whole(10)
    assert world.oracle.latest() in (10, 20) and world.oracle.whole(world.oracle.latest())


def test_a_step_that_was_passed_does_not_move_their_state_file_back(world):
    world.oracle.unjudged = _NAMES
    job = world.start()
    for step in (10, 20):
        job.stage(step, companions=companions(step))
    job.clock.hurried = True
    while job.queue:
        job.commit_next()
    assert world.told("committed") == [20, 10]
    assert in_bucket(world) == {**companions(10), **companions(20)}
