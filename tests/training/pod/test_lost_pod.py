"""A pod whose client runs on one of its hosts, and so dies with the workers and the stage."""

import os
import re
import shutil
import signal

import pytest

from tests.training.cluster import Cluster
from tests.training.pod import model
from tests.training.processes import starting
from tests.training.support import eventually, stored_steps

pytestmark = pytest.mark.tensorflow


def committed(job):
    return max(map(int, re.findall(r"step (\d+) committed", job.log)), default=0)


@pytest.mark.full
def test_each_new_pod_goes_on_from_the_last_commit(emulator, bucket_dir, tmp_path):
    stage, safe = tmp_path / "stage", 0
    settings = {"route": "direct", "step_seconds": 0, "save_every": 1, "shutdown_grace": 5}
    with starting("tests.training.pod.job", bucket_dir, tmp_path) as start:
        for ending, status in [(signal.SIGTERM, 143), (signal.SIGKILL, -9), (None, 0)]:
            stage.mkdir()
            with Cluster(emulator, stage, tasks=2, processes=1, long_retries=True) as pod:
                last = 10**6 if ending else safe + 4
                job = start(last, addresses=pod.addresses, staging_dir=str(stage), **settings)
                if ending:
                    eventually(lambda: committed(job) > safe)  # noqa: B023
                    for pid in (pod.pid(0), job.process.pid):
                        os.kill(pid, ending)
                assert job.process.wait(90) == status
            shutil.rmtree(stage)
            assert job.trained[0] in (safe + 1, safe + 2)
            assert ending != signal.SIGTERM or "at risk" in job.log
            safe = latest_step(emulator, bucket_dir)
            assert safe >= committed(job)
    assert safe == last
    model.assert_as_if_unbroken(bucket_dir, stored_steps(bucket_dir))


def latest_step(emulator, model_dir):
    """Reads the state file without TensorFlow, which caches it."""
    return int(re.search(rb'-(\d+)"', emulator.read(f"{model_dir}/checkpoint"))[1])
