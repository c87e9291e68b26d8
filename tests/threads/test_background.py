"""Commits, deletes and reports, beside training. Staging takes 2 s."""

import logging

import pytest

from tests.publish.rig.memory_store import MemoryStore, Wire
from tests.threads.gates import down, slow
from tests.threads.trainer import Trainer
from tfckpt_hooks import CheckpointError, RetryPolicy, WriterConflictError
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.publish.outside_files import OutsideFiles


def test_uploads_that_lag_behind_the_saves_go_oldest_first(world, start):
    job = start(gate=slow(world, 10))
    for step in (1, 2, 3):
        job.save(step)
    assert job.background.status().pending_steps == (1, 2)
    job.wait()
    assert job.told("committed") == [(2 + 10 * step, "committed", step) for step in (1, 2, 3)]


@pytest.mark.parametrize(("keep", "order"), [(0, [4, 1, 2, 3]), (2, [4, 3])])
def test_after_an_outage_the_newest_goes_first_within_one_backoff(world, start, keep, order):
    job = start(keep=keep, retry=RetryPolicy(max_delay=10))
    job.gate = down(world, 1000)
    for step in (1, 2, 3, 4):
        job.run_until(100 * step)
        job.save(step)
    job.wait()
    assert [step for _, _, step in job.told("committed")] == order
    assert 1000 <= job.now <= 1010


def test_a_delete_that_hangs_holds_no_commit_up(world, start):
    job = start(keep=1, gate=slow(world, 500, "model.ckpt", "delete"))
    for step in (1, 2, 3):
        job.run_until(10 * step)
        job.save(step)
    job.wait()
    assert job.told("committed", "retired") == [(10 * n + 2, "committed", n) for n in (1, 2, 3)]


def test_a_request_that_never_returns_fails_the_job_a_minute_after_the_deadline(world, start):
    job = start(retry=RetryPolicy(deadline=300), gate=slow(world, 10**6))
    job.save(1)
    with pytest.raises(CheckpointError, match=r"without progress.*not committed: 1"):
        job.wait()
    assert job.now == pytest.approx(362, abs=0.1)


def test_a_long_upload_is_reported_every_30_seconds(world, start, caplog):
    caplog.set_level(logging.INFO, "tfckpt_hooks")
    job = start(gate=slow(world, 130))
    job.save(1)
    job.wait()
    assert caplog.text.count("step 1 is uploading") == 3  # At 60, 90 and 120 s.


def test_a_job_that_a_bad_launch_has_stopped_stages_its_step_for_the_restart(world, start):
    job, home = start(), world.host
    job.save(1)
    job.wait()
    world.host = world.new_host()
    bad_launch = Trainer(world)
    bad_launch.open_session()
    bad_launch.close()
    job.run_until(10)
    with pytest.raises(WriterConflictError):
        job.health.check()
    job.save(7)
    job.close_session()
    job.close()
    world.host = home
    assert (job.told("failed"), Trainer(world).open_session()) == ([(5, "failed", None)], 7)


def test_summaries_reach_the_bucket_every_30_seconds(world, start):
    world.oracle.unjudged, job, seen = ("events",), start(), []
    for time in (10, 29, 31, 59, 61):
        job.run_until(time)
        seen.append(world.bucket.data.get("events"))
        job.sender.append("events", b".")
    assert seen == [None, None, b"..", b"..", b"...."]


def test_those_for_another_folder_wait_in_memory_through_an_outage(world, start):
    job, logs, seen = start(), MemoryStore(), []
    job.connection.open_unretried = lambda folder: Wire(logs, down(world, 200))
    files = OutsideFiles("gs://logs", job.connection)
    for time, data in [(10, bytes(8 * MIB)), (239, b"."), (241, b"."), (361, b"")]:
        job.run_until(time)
        seen.append([len(data) for data in logs.data.values()])
        files.append("events", data)
    assert seen == [[], [], [8 * MIB + 1], [8 * MIB + 1, 1]]
