"""Fails or crashes at each operation in turn. The oracle judges every change on the way."""

import contextlib
import errno
import itertools
import logging
import random

import pytest

from tests.publish.rig import situations
from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import Job, Killed, Trap, World
from tfckpt_hooks.errors import CheckpointError, StoreError, TransientError
from tfckpt_hooks.formats import names

_KEEP = 2
_TRANSIENT = ["503", "lost reply"]
_DISK_FAULTS = ["ENOSPC", "EIO after the effect"]
_CRASHES = ["kill", "power cut", "uneven power cut", "kill, and a power cut later"]


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def recover(job):
    job.open()
    job.publisher.cleaner.retire()


def save_and_retire(job):
    job.open()
    job.stage(110, early=True, part_size=256)
    job.stage(120, remote=[0], part_size=256)
    job.save(130, shard_count=1, part_size=256)


def save_in_many_parts(job):
    job.open()
    job.save(110, shard_count=1, shard_size=34 * 256, part_size=256)


def bucket_that_keeps_compose_sources(world):
    world.bucket.consumes = False
    return situations.newest_damaged_and_next_staged(world)


_CASES = [
    (situations.empty_bucket, save_and_retire),
    (situations.empty_bucket, save_in_many_parts),
    (bucket_that_keeps_compose_sources, recover),
    *((situation, recover) for situation in situations.ALL),
]


@pytest.mark.parametrize("crash", [False, True], ids=["failure", "crash"])
@pytest.mark.parametrize("situation, work", _CASES, ids=lambda function: function.__name__)
def test_promises_hold_whichever_operation_goes_wrong(situation, work, crash):
    with scratch_folder() as folder:
        world, gate = World(folder), Trap()
        situation(world)
        work(Job(world, keep=_KEEP, gate=gate))
    assert len(gate.seen) >= (15 if work is recover else 70)
    assert {operation.on_disk for operation in gate.seen} == {True, False}

    for point, operation in enumerate(gate.seen):
        for fault in _faults_for(operation, gate.seen[point - 1], crash):
            try:
                with scratch_folder() as folder:
                    assert str(_run(World(folder), situation, work, point, fault)) == str(operation)
            except BaseException as error:
                raise AssertionError(f"{fault} at operation {point}, {operation}") from error


def _faults_for(operation, previous, crash):
    if not crash and operation.on_disk:
        return _DISK_FAULTS
    if not crash:
        return ["503", "403"] if operation.if_generation is None else [*_TRANSIENT, "403"]
    # A read changes nothing, so a power cut after one is a power cut before it.
    if previous.on_disk:
        return _CRASHES
    return _CRASHES[:1] if previous.if_generation is None else _CRASHES[:2]


def _run(world, situation, work, point, fault):
    def go_wrong(operation):
        if fault in ("lost reply", "EIO after the effect"):
            with contextlib.suppress(StoreError):
                operation.apply()
        if fault in _TRANSIENT:
            raise TransientError(fault)
        if fault in _DISK_FAULTS:
            raise OSError(getattr(errno, fault.split()[0]), fault)
        raise StoreError(fault, 403)

    least = situation(world)
    counter = itertools.count()
    trap = Trap(lambda _: next(counter) == point, None if fault in _CRASHES else go_wrong)
    job = Job(world, keep=_KEEP, gate=trap)
    try:
        work(job)
    except Killed:
        pass
    except (CheckpointError, OSError) as error:
        assert fault not in _TRANSIENT and fault in str(error)
    else:
        assert not world.uncommitted()

    if fault in ("power cut", "uneven power cut"):
        rng = random.Random(point)
        world.host.disk.cut_power(lambda: fault != "power cut" and rng.random() < 0.5)
    resumed = _check_restart(world, power_cut=fault == "kill, and a power cut later")
    if work is recover and resumed != least:
        # The cut undid the delete of the damaged step's staged copy, which then mends it.
        assert "power cut" in fault and (situation, resumed) == (situations.newest_damaged, 20)
    return trap.sprung


def _check_restart(world, power_cut):
    oracle = world.oracle
    job = world.start(keep=_KEEP)
    assert not world.uncommitted()
    resumed = job.resume.step
    assert resumed == oracle.latest()

    # What the dead job did not sync must not undo what this one stages.
    job.stage(200, shard_count=1, part_size=256)
    if power_cut:
        world.host.disk.cut_power()
        job = world.start(keep=_KEEP)
        job.publisher.cleaner.retire()
    else:
        job.commit_next()
    assert oracle.latest() == 200
    assert all(oracle.whole(step) for step in oracle.steps())
    assert len(oracle.listed()) <= _KEEP
    assert oracle.ledger_was_lost or oracle.steps() == oracle.listed()
    assert not world.bucket.names(names.PARTS)
    assert not world.host.stage.step_folders()
    return resumed
