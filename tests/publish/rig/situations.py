"""States that a run may be in when a job starts. Each returns the step that it must resume at."""

from __future__ import annotations

import contextlib

from tests.publish.rig.world import Killed, Trap, at
from tfckpt_hooks.formats import names


def die_in_commit(world, step, matches, host=None, **options):
    """Kills a job just before the first operation of a save that `matches`."""
    job = world.start(host=host)
    job.gate = Trap(matches)
    with contextlib.suppress(Killed):
        job.save(step, **options)
    assert job.gate.sprung
    return job


def stock_state(*steps, folder=""):
    lines = [f'model_checkpoint_path: "{folder}model.ckpt-{steps[-1]}"']
    lines += [f'all_model_checkpoint_paths: "{folder}model.ckpt-{step}"' for step in steps]
    return "".join(line + "\n" for line in lines).encode()


def empty_bucket(world):
    return None


def retirement_due(world):
    world.train(10, 20, 30, keep=1, grace=1000)
    return 30


def two_steps_staged(world):
    job = world.train(10)
    job.stage(20, remote=[1])
    job.stage(30)
    return 30


def first_commit_half_placed(world):
    die_in_commit(world, 10, at("compose", "-10.meta"), remote=[0])
    return 10


def placed_but_not_named(world):
    world.train(10)
    die_in_commit(world, 20, at("write", names.STATE))
    return 20


def half_placed_by_a_lost_host(world):
    world.train(10)
    die_in_commit(world, 20, at("compose", "-20.index"), host=world.new_host())
    return 10


def newest_damaged(world):
    world.train(10, 20)
    world.damage(20)
    return 10


def newest_damaged_and_next_staged(world):
    world.train(10, 20).stage(30)
    world.damage(20, names.INDEX, "cut")
    return 30


def all_damaged_and_next_staged(world):
    world.train(10).stage(20)
    world.damage(10, how="delete")
    return 20


def state_garbled(world):
    world.train(10, 20).stage(30)
    world.spoil_state(b"\xff\x00")
    return 30


def rolled_back_by_hand(world):
    world.train(10, 20, 30).stage(40)
    world.host.staged.clear()
    world.roll_back_by_hand(10)
    return 10


def stage_torn(world):
    job = world.train(10)
    job.host.disk.write(job.stage(20).save.folder / names.META, [b"torn"])
    world.host.staged.clear()
    job.stage(30)
    return 30


def written_by_stock(world):
    world.write_as_stock(10, 20)
    world.bucket.put(names.STATE, stock_state(10, 20, folder="gs://bucket/run1/"))
    return 20


ALL = [
    empty_bucket,
    retirement_due,
    two_steps_staged,
    first_commit_half_placed,
    placed_but_not_named,
    half_placed_by_a_lost_host,
    newest_damaged,
    newest_damaged_and_next_staged,
    all_damaged_and_next_staged,
    state_garbled,
    rolled_back_by_hand,
    stage_torn,
    written_by_stock,
]
