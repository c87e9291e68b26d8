"""Real training processes: started, killed and started again."""

import re
import signal

import pytest

from tests.training.processes import starting
from tests.training.support import OUTAGE, assert_exact, eventually, stored_steps
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def start(bucket_dir, tmp_path):
    with starting("tests.training.job", bucket_dir, tmp_path) as start_job:
        yield start_job


@pytest.mark.every_stack
@pytest.mark.full
def test_after_sigkill_a_restart_resends_only_what_was_in_flight(start, emulator, bucket_dir):
    stuck_part = r"parts/5-\w+/data-00000-of-00001\.2097152-"
    emulator.set_faults(FaultPlan(Fault("stall", operations=["write"], name=stuck_part)))
    job = start(size=1_000_000, hang_at=12, fork=True)
    job.wait_for("step 10 staged")
    eventually(lambda: len(emulator.names(f"{bucket_dir}/.tfckpt/parts/5-")) == 8 - 1 + 2)
    assert job.stop(signal.SIGKILL) == -signal.SIGKILL
    emulator.set_faults(None)
    emulator.requests(clear=True)

    restart = start(max_steps=13, size=1_000_000)
    assert restart.process.wait(90) == 0, restart.log
    assert restart.trained == [11, 12, 13]
    assert "holds the stage" not in restart.log, "the dead job's forked child kept its lock"
    resent = [
        r.name
        for r in emulator.requests()
        if r.operation == "write" and re.search(r"parts/5-\w+/(?!commit-)", r.name)
    ]
    assert len(resent) == 1
    assert re.search(stuck_part, resent[0])
    assert_exact(bucket_dir, [0, 5, 10, 13])


@pytest.mark.full
def test_kills_at_odd_moments_lose_no_staged_step(start, bucket_dir):
    staged = set()
    for cue in ("saved to memory", "staged:", "committed:"):
        job = start(every=3, size=500_000)
        job.wait_for("trained")
        seen = job.log.count(cue)
        eventually(lambda: job.log.count(cue) > seen)  # noqa: B023
        job.stop(signal.SIGKILL)
        assert job.trained[0] > max(staged, default=0)
        staged.update(map(int, re.findall(r"step (\d+) staged", job.log)))
    assert start(max_steps=1, size=500_000).process.wait(90) == 0
    assert staged <= set(stored_steps(bucket_dir))
    assert_exact(bucket_dir, stored_steps(bucket_dir))


@pytest.mark.every_stack
def test_sigterm_saves_the_current_step_runs_earlier_handlers_and_exits(start, bucket_dir):
    job = start(every=10**6, fork=True)
    job.wait_for("trained 7")
    assert "SIGTERM" not in job.log, "terminating a forked child was taken for our own signal"
    assert job.stop(signal.SIGTERM) == 143
    assert job.log.index(f"step {job.trained[-1]} committed") < job.log.index("earlier handler ran")
    assert_exact(bucket_dir, [0, job.trained[-1]])


@pytest.mark.full
def test_sigterm_in_an_outage_leaves_the_step_staged_for_the_restart(start, emulator, bucket_dir):
    job = start(every=10**6, shutdown_grace=4)
    job.wait_for("step 0 committed")
    emulator.set_faults(OUTAGE)
    assert job.stop(signal.SIGTERM) == 143
    assert f"not committed: {job.trained[-1]}" in job.log
    assert "earlier handler ran" in job.log

    waiting = start(shutdown_grace=1)
    waiting.wait_for("Retrying")
    assert waiting.stop(signal.SIGTERM) == 143

    emulator.set_faults(None)
    assert start(max_steps=1).process.wait(90) == 0
    assert_exact(bucket_dir, [0, job.trained[-1]])


@pytest.mark.full
def test_sigterm_ends_a_job_whose_step_never_returns(start):
    job = start(hang_at=2, shutdown_grace=1)
    job.wait_for("trained 2")
    job.wait_for("step 0 committed")
    assert job.stop(signal.SIGTERM) == 143
    assert "the training step did not end" in job.log
    assert "SIGTERM: steps 1 to 1 are lost" in job.log


@pytest.mark.full
def test_a_second_job_on_the_same_machine_takes_over(start, bucket_dir):
    older = start(every=100)
    older.wait_for("trained 1")
    newer = start(every=7)
    assert older.process.wait(90) == 1
    assert "WriterConflictError" in older.log
    newer.wait_for("trained")
    assert newer.stop(signal.SIGTERM) == 143
    assert_exact(bucket_dir, stored_steps(bucket_dir))
    assert stored_steps(bucket_dir)[-1] == newer.trained[-1]


@pytest.mark.full
def test_a_requester_pays_bucket_is_saved_to_and_restored_from(start, tmp_path, monkeypatch):
    with Emulator(tmp_path / "paying", requester_pays=True) as paying:
        for variable, value in paying.environment().items():
            monkeypatch.setenv(variable, value)
        first = start(max_steps=2, user_project="ours")
        assert first.process.wait(90) == 0, first.log
        variable, value = re.search(
            r"does not cover restores.* with (\w+)=(\S+)", first.log
        ).groups()
        monkeypatch.setenv(variable, value)
        second = start(max_steps=4, user_project="ours")
        assert second.process.wait(90) == 0, second.log
    assert second.trained == [3, 4]


def test_a_tpu_that_is_seen_to_be_preempted_counts_as_sigterm(start, bucket_dir):
    job = start(every=10**6, preempt=1)
    assert job.process.wait(90) == 143
    assert_exact(bucket_dir, [0, job.trained[-1]])
