"""SIGTERM, with a grace of 25 s. Staging takes 2 s."""

import pytest

from tests.threads.gates import down, slow


@pytest.mark.parametrize(
    ("staging", "upload", "outcome", "exit_at"),
    [
        (2, 5, [(12, "staged", 1), (17, "committed", 1)], 17),
        (2, 99, [(12, "staged", 1)], 28),  # This request does not notice that it is cut.
        (99, 5, [(25, "lost", 1)], 25),
    ],
)
def test_a_step_that_ends_after_10_seconds(world, start, staging, upload, outcome, exit_at):
    job = start(staging_seconds=staging, gate=slow(world, upload))
    job.receive_sigterm()
    job.run_until(10)
    assert job.save_and_exit(1) == 143
    assert (job.told("staged", "committed", "lost"), job.exited_at) == (outcome, exit_at)


def test_a_step_that_never_ends_is_cut_off_3_seconds_after_the_grace(start):
    job = start(staging_seconds=99)
    job.save(1)
    job.receive_sigterm()
    job.run_until(60)
    assert (job.told("lost"), job.exited_at) == ([(28, "lost", 1)], 28)


def test_a_long_backoff_is_cut_short(world, start):
    job = start()
    job.gate = down(world, 3000)
    job.save(1)
    job.run_until(2995)
    job.receive_sigterm()
    job.save_and_exit(2)
    assert [step for _, _, step in job.told("committed")] == [2, 1]
    assert 3000 <= job.exited_at <= 3002


@pytest.mark.parametrize(("grace", "committed"), [(60, [2, 1]), (12, [1])])
def test_an_upload_gives_way_to_the_newest_step_only_if_that_can_finish(
    world, start, grace, committed
):
    """Eight shards go up one by one, in 2 s each. SIGTERM comes when five are up."""
    job = start(hosts=8, threads=1, grace=grace, gate=slow(world, 2))
    job.save(1)
    job.run_until(12.5)
    job.receive_sigterm()
    job.save_and_exit(2)
    assert [step for _, _, step in job.told("committed")] == committed
