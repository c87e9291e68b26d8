"""Real processes on the TPU branch, signalled. Their workers retry for as long as by default."""

import re
import signal

import pytest

from tests.training.cluster import Cluster
from tests.training.pod import model
from tests.training.processes import starting
from tests.training.support import OUTAGE, eventually, stored_steps
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def patient_host(shared_emulator, hidden_stage):
    """With the fewest threads that the pretend TPU runs on."""
    with Cluster(shared_emulator, hidden_stage, tasks=1, threads=2, long_retries=True) as cluster:
        yield cluster


@pytest.fixture
def start(patient_host, bucket_dir, tmp_path):
    with starting("tests.training.pod.job", bucket_dir, tmp_path) as start_job:
        yield lambda **settings: start_job(
            **{"addresses": patient_host.addresses, "route": "direct", **settings}
        )


@pytest.mark.full
def test_sigterm_and_a_kill_end_in_the_weights_of_an_unbroken_run(start, bucket_dir):
    stopped = start(step_seconds=0)
    stopped.wait_for("trained 6")
    assert stopped.stop(signal.SIGTERM) == 143
    last = stopped.trained[-1]
    assert stored_steps(bucket_dir) == [0, last]
    assert "are lost" not in stopped.log

    killed = start(step_seconds=0, every=10)
    saved = max(10, last + 2)
    killed.wait_for(f"step {saved} staged")
    killed.stop(signal.SIGKILL)
    assert killed.trained[0] == last + 2

    end = killed.trained[-1] + 4
    resumed = start(step_seconds=0, max_steps=end)
    assert resumed.process.wait(90) == 0
    assert resumed.trained[0] > saved
    model.assert_as_if_unbroken(bucket_dir, stored_steps(bucket_dir))
    assert stored_steps(bucket_dir)[-1] == end
    assert model.summaries(bucket_dir)[:last] == [(n + 1, n) for n in range(last)]


@pytest.mark.full
def test_writes_that_take_most_of_the_grace_are_not_given_up(start, bucket_dir, emulator):
    job = start(size=250_000, shutdown_grace=16, save_graph=False)
    job.wait_for("step 0 committed")
    emulator.set_faults(FaultPlan(bytes_per_second=10**6 / 8.5))
    assert job.stop(signal.SIGTERM) == 143
    assert "Gathering" not in job.log
    emulator.set_faults(None)
    last = int(re.findall(r"step (\d+) saved to memory", job.log)[-1])  # It may be within a loop.
    assert last >= max([1, *job.trained])
    model.assert_as_if_unbroken(bucket_dir, [0, last])


@pytest.mark.full
def test_hung_writes_neither_stop_training_nor_cost_the_save_at_sigterm(
    start, bucket_dir, emulator
):
    """The hosts' writes fail while the client's get through, so the hosts do begin them."""
    emulator.set_faults(FaultPlan(Fault("error", client="tensorflow", name="parts/[1-9]")))
    job = start(size=10 * 2**20, every=10, shutdown_grace=20)
    job.wait_for("trained 18")
    eventually(lambda: any(request.fault for request in emulator.requests()))
    emulator.set_faults(OUTAGE)
    assert job.stop(signal.SIGTERM) == 143
    last = job.trained[-1]
    assert {"10", str(last)} <= set(re.findall(r"step (\d+) staged", job.log))
    assert "lost" not in job.log

    emulator.set_faults(None)
    assert start(size=10 * 2**20, max_steps=1).process.wait(90) == 0
    model.assert_as_if_unbroken(bucket_dir, sorted({0, 10, last} | {20} & set(range(last))))


def test_an_exit_in_mid_loop_names_the_steps_that_it_loses(start, bucket_dir):
    job = start(loop=40, step_seconds=0.1, shutdown_grace=0.5, max_loop_time=None)
    job.wait_for("trained 40")
    job.wait_for("step 0 committed")
    eventually(lambda: job.log.count("Dequeue next") >= 2)
    assert job.stop(signal.SIGTERM) == 143
    assert "exiting within 0.5 s. Steps 1 to 80 are at risk" in job.log
    assert "steps 1 to 80 are lost (the last 40 in a loop that had not ended)" in job.log


@pytest.mark.parametrize("on_the_vm", [pytest.param(True, marks=pytest.mark.tpu_vm), False])
def test_by_default_a_shutdown_saves_in_what_would_be_mid_loop(start, bucket_dir, on_the_vm):
    place = {"addresses": [], "route": "auto"} if on_the_vm else {}
    job = start(loop=10**5, step_seconds=0.1, **place)
    job.wait_for("Enqueue next (16)")
    job.process.send_signal(signal.SIGTERM)
    assert job.stop(signal.SIGHUP) == 143
    last = sum(map(int, re.findall(r"Enqueue next \((\d+)\)", job.log)))
    model.assert_as_if_unbroken(bucket_dir, [0, last])


@pytest.mark.parametrize("on_the_vm", [True, pytest.param(False, marks=pytest.mark.full)])
def test_ctrl_c_commits_the_running_loop(start, bucket_dir, on_the_vm):
    place = {"addresses": [], "route": "auto"} if on_the_vm else {}
    job = start(loop=10**5, step_seconds=0.1, **place)
    job.wait_for("Enqueue next (4)")
    assert job.stop(signal.SIGINT) == -signal.SIGINT
    assert "KeyboardInterrupt" in job.log
    last = sum(map(int, re.findall(r"Enqueue next \((\d+)\)", job.log)))
    model.assert_as_if_unbroken(bucket_dir, [0, last])


@pytest.mark.full
def test_a_second_ctrl_c_does_not_wait_for_the_loop(start):
    job = start(loop=10**5, step_seconds=0.1, max_loop_time=None)
    job.wait_for("Dequeue next")
    job.process.send_signal(signal.SIGINT)
    job.wait_for("Ctrl-C: saving")
    assert job.stop(signal.SIGINT) == -signal.SIGINT


@pytest.mark.full
def test_a_loop_that_outlasts_the_notice_has_the_one_before_committed(start, bucket_dir):
    job = start(loop=200, step_seconds=0.1, shutdown_grace=12, max_loop_time=None)
    job.wait_for("trained 200")
    eventually(lambda: job.log.count("Dequeue next") >= 2)
    assert job.stop(signal.SIGTERM) == 143
    model.assert_as_if_unbroken(bucket_dir, [0, 200])
