import os
import subprocess
import sys

import pytest

from tests.entry_points.launcher import ROOT, TINY_T5
from tests.entry_points.tiny_t5 import needs_t5

pytestmark = pytest.mark.tensorflow

EXAMPLES = ROOT / "examples"


@needs_t5
@pytest.mark.full
def test_the_gin_example_trains_t5(launcher, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [TINY_T5 / "train.sh", "my run"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    run = launcher.stock_view(tmp_path / "my run")
    assert run.steps == [0, 10, 20]
    assert ".tfckpt" in run.files


def test_the_listener_example_trains_a_tpu_estimator(launcher, model_dir):
    output = launcher.run(EXAMPLES / "tpu_estimator.py", model_dir)
    assert "Newest committed step: 30" in output
    assert launcher.stock_view(model_dir).steps == [0, 10, 20, 30]


@pytest.mark.full
def test_the_pytest_example_passes(launcher):
    example = EXAMPLES / "test_checkpointing.py"
    assert "2 passed" in launcher.run("-m", "pytest", "-p", "no:cacheprovider", example)
