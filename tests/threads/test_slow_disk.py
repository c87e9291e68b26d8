"""A stage whose every sync takes 100 s. Writing a snapshot there takes 2 s, and uploading it 5."""

import pytest

from tests.publish.rig.scheduler import Killed
from tests.threads.gates import down, slow
from tests.threads.trainer import Trainer
from tfckpt_hooks.stage.stage import step_in


def slow_disk(job, bucket=None):
    bucket = bucket or slow(job.world, 5)

    def gate(operation):
        if operation.kind == "disk-sync":
            job.world.clock.sleep(100)
        if job.clock.cancelled:
            raise Killed
        return bucket(operation)

    job.gate = gate
    return job


def kill(job):
    job.clock.cancel()
    job.world.clock.sleep(100)
    job.world.host.stage.unlock()


def test_no_commit_waits_for_it_nor_does_the_next_save(start):
    job = slow_disk(start())
    for step in (1, 2):
        job.save(step)
    job.wait()
    assert job.told("staged", "committed") == [
        (7, "staged", 1),
        (7, "committed", 1),
        (14, "staged", 2),
        (14, "committed", 2),
    ]


def test_nor_does_the_save_at_sigterm(start):
    job = slow_disk(start())
    job.save(1)
    job.receive_sigterm()
    assert job.save_and_exit(2) == 143
    assert (job.told("committed", "lost")[-1], job.exited_at) == ((14, "committed", 2), 16)


def test_in_an_outage_it_is_staged_only_once_it_would_outlast_a_power_cut(world, start):
    job = start()
    slow_disk(job, down(world, 2000)).save(1)
    job.saver.wait_until_staged()
    assert job.now > 100
    kill(job)
    world.host.disk.cut_power()
    assert Trainer(world).open_session() == 1


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_restart_after_a_commit_that_was_never_synced_reports_no_loss(world, start, power_cut):
    job = slow_disk(start())
    job.save(1)
    job.wait()
    world.host.disk.gate = lambda operation: operation.apply()
    world.host.disk.write(world.host.stage.side / "events@0", [b"."])
    world.host.disk.gate = job.gate
    kill(job)
    if power_cut:
        world.host.disk.cut_power()
    assert Trainer(world).open_session() == 1
    assert (job.told("lost", "set_aside"), world.host.aside()) == ([], [])
    assert not world.host.stage.step_folders()


def test_a_power_cut_brings_back_no_step_that_left_the_stage(world, start):
    job = start(keep=1)
    job.gate = down(world, 50)
    job.save(1)
    job.wait()
    world.clock.sleep(100)
    slow_disk(job).save(2)
    job.wait()
    kill(job)
    world.host.disk.cut_power()
    assert not [folder for folder in world.host.stage.step_folders() if step_in(folder) == 1]
    assert Trainer(world).open_session() == 2
    assert world.host.aside() == []


def test_files_that_wait_to_be_removed_still_count_against_the_limit(start):
    job = slow_disk(start(max_bytes=6000))
    for step in (1, 2, 3):
        job.save(step)
    job.wait()
    assert job.told("committed")[-1][0] > 100
