"""One snapshot at a time, from its taking until it is staged. Staging takes 2 s."""

import pytest

from tfckpt_hooks import CheckpointError, RetryPolicy


@pytest.mark.parametrize(("second_at", "pause"), [(0.5, 1.5), (2, 0), (10, 0)])
def test_a_save_pauses_training_only_until_the_one_before_is_staged(start, second_at, pause):
    job = start()
    job.save(1)
    job.run_until(second_at)
    job.save(2)
    assert job.progress.pause == pytest.approx(pause, abs=1e-3)
    job.wait()
    assert job.told("staged") == [(2, "staged", 1), (second_at + pause + 2, "staged", 2)]


@pytest.mark.parametrize(("staging", "outcome"), [(20, (20, "staged", 1)), (99, (25, "lost", 1))])
def test_a_session_that_ends_waits_for_its_snapshot_up_to_a_limit(start, staging, outcome):
    job = start(staging_seconds=staging)
    job.save(1)
    job.close_session(idle_limit=24.95)
    assert (job.told("staged", "lost"), job.now) == ([outcome], outcome[0])


def test_a_step_that_was_lost_is_saved_again_in_the_next_session(start):
    job = start(staging_seconds=99)
    job.save(1)
    job.close_session(idle_limit=4.95)
    job.gather.seconds = 2
    job.open_session()
    job.save(1)
    job.wait()
    assert job.told("lost", "committed") == [(5, "lost", 1), (7, "committed", 1)]


def test_a_stuck_save_is_named_each_minute_and_stops_the_job_at_the_deadline(start, caplog):
    job = start(staging_seconds=10**6, retry=RetryPolicy(deadline=150))
    job.save(1)
    with pytest.raises(
        CheckpointError, match="step 1 is in its staging phase, at shard 0 on host0"
    ):
        job.save(2)
    assert (job.now, caplog.text.count("Still waiting")) == (150.5, 2)


def test_the_same_step_is_saved_once_and_an_earlier_one_is_refused(start):
    job = start()
    job.save(5)
    job.save(5)
    with pytest.raises(CheckpointError, match="went back from 5 to 4"):
        job.save(4)
    assert job.told("snapshot") == [(0, "snapshot", 5)]
