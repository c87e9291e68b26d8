"""Real T5 on a TPU VM, under `tfckpt run`."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.test_run import until as wait_until
from tests.entry_points.interruptions import sessions_in
from tests.entry_points.launcher import ROOT, TINY_T5
from tests.entry_points.tiny_t5 import (
    OLD_T5,
    OURS,
    TINY,
    bind,
    data_in_bucket,
    needs_t5,
    on_tpu,
    steps_committed,
    t5,
    until,
)
from tfckpt_hooks import open_run
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = [
    pytest.mark.tensorflow,
    needs_t5,
    pytest.mark.skipif(OLD_T5, reason="its TensorFlow is older than TPU VMs"),
]
# Like ssh, it has the job run elsewhere: here in the fork server, which saves the imports.
REMOTE = ["sh", "-c", "echo >> asked; read status < answer; exit $status"]


def training(model_dir, last_step, *flags):
    flags = (until(last_step), bind("utils.run.iterations_per_loop", 10), *flags)
    return t5(model_dir, TINY, OURS, *on_tpu(), *data_in_bucket(), *flags)


@pytest.fixture
def supervising(emulator, model_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    os.mkfifo(tmp_path / "answer")
    (tmp_path / "asked").touch()
    environment = {name: value for name, value in os.environ.items() if "GCS_RETRY" not in name}
    environment.update(emulator.environment(), XDG_STATE_HOME=str(tmp_path))
    environment["PYTHONPATH"] = f"{ROOT}:{TINY_T5}"

    @contextlib.contextmanager
    def supervise(command, *flags):
        argv = [sys.executable, "-m", "tfckpt_hooks.cli", "run", model_dir, *flags, "--", *command]
        with open(tmp_path / "log", "w") as log:
            process = subprocess.Popen(argv, cwd=tmp_path, env=environment, stderr=log)
        process.log = (tmp_path / "log").read_text
        try:
            yield process
        finally:
            process.terminate()
            process.wait()
            print(process.log())

    return supervise


@pytest.fixture
def remote(launcher, tmp_path):
    """Serves the next start that REMOTE asks for."""
    served = []

    @contextlib.contextmanager
    def serve(argv):
        wait_until(lambda: len((tmp_path / "asked").read_text()) > len(served))
        with launcher.running(argv, cwd=ROOT) as job:
            served.append(job)
            yield job
            status = job.wait()
        (tmp_path / "answer").write_text(f"{status if status >= 0 else 255}\n")

    return serve


def test_t5_is_killed_goes_on_and_is_then_left_finished(supervising, remote, model_dir):
    with supervising(REMOTE) as supervisor:
        with remote(training(model_dir, 10**9)) as job:
            wait_until(lambda: any(steps_committed(job.output())), 300)
            job.kill()
        with open_run(model_dir) as run:
            last_step = run.status().committed_step + 100  # Past what the stage may hold.
        with remote(training(model_dir, last_step, bind("utils.run.save_checkpoints_steps", 999))):
            pass
        assert supervisor.wait(60) == 0
    assert "exited with 255" in supervisor.log() and "Training has finished" in supervisor.log()
    with open_run(model_dir) as run:
        assert [checkpoint.step for checkpoint in run.follow()] == [last_step]
    with supervising(REMOTE) as supervisor:
        with remote(training(model_dir, last_step)) as job:
            pass
        assert (supervisor.wait(60), "Nothing to train" in job.output()) == (0, True)


@pytest.mark.full
def test_t5_that_has_diverged_is_not_started_again(supervising, remote, model_dir):
    with supervising(REMOTE) as supervisor:
        with remote(training(model_dir, 1000, bind("utils.run.learning_rate_schedule", 1e30))):
            pass
        assert (supervisor.wait(60), "has diverged" in supervisor.log()) == (1, True)


@pytest.mark.full
def test_t5_with_a_refused_setting_is_not_started_again(supervising, remote, model_dir):
    with supervising(REMOTE) as supervisor:
        with remote(training(model_dir, 20, bind("StagedCheckpointListener.save_every", "often"))):
            pass
        assert (supervisor.wait(60), "was refused" in supervisor.log()) == (78, True)


@pytest.mark.full
def test_t5_that_was_taken_over_is_not_started_again(supervising, launcher, model_dir):
    with supervising([sys.executable, *training(model_dir, 10**9)]) as supervisor:
        wait_until(lambda: any(steps_committed(supervisor.log())), 300)
        with launcher.running(training(model_dir, 10**9), cwd=ROOT):
            assert supervisor.wait(300) == 1
    assert "taken the run over" in supervisor.log().splitlines()[-1]


@pytest.mark.full
def test_t5_pauses_for_an_outage_is_replaced_when_frozen_and_stops_in_order(
    supervising, emulator, model_dir
):
    def loops():
        return [len(session.loops) for session in sessions_in(supervisor.log())]

    def refusals():
        failed = (r.name for r in emulator.requests() if r.bucket == "data" and r.status == 503)
        return max(collections.Counter(failed).values(), default=0)

    command = training(model_dir, 10**9, bind("utils.run.save_checkpoints_steps", 10**6))
    with supervising([sys.executable, *command], "--hang-timeout=60") as supervisor:
        wait_until(lambda: sum(loops()) > 5, 300)
        emulator.set_faults(FaultPlan(Fault("error")))
        began = time.monotonic()
        # TensorFlow's backoff has overflowed by then. It must neither sleep for ever nor spin.
        wait_until(lambda: time.sleep(2) or refusals() > 70, 300)
        assert time.monotonic() - began > 60
        emulator.set_faults(None)
        (before,) = loops()
        wait_until(lambda: loops()[0] > before + 2)
        assert len(loops()) == 1 and "thread has died" not in supervisor.log()

        owner = emulator.read(f"{model_dir}/.tfckpt/owner")
        os.kill(json.loads(owner)["pid"], signal.SIGSTOP)
        wait_until(lambda: len(loops()) == 2 and loops()[1] > 2, 400)
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(60) == 143
    assert supervisor.log().count("The command hung") == 1
    with open_run(model_dir) as run:
        assert (run.status().state, run.status().steps_at_risk) == ("stopped", 0)
