"""Folders as people type them either give a run that stock TensorFlow restores, or are refused."""

import uuid

import pytest

from tests.entry_points.launcher import PROGRAMS
from tests.entry_points.tiny_t5 import OLD_T5

pytestmark = pytest.mark.tensorflow

COUNTER = PROGRAMS / "counter.py"
ODD = "my run+1 100% %20 #2 été"


@pytest.fixture
def bucket(emulator):
    name = uuid.uuid4().hex
    emulator.create_bucket(name)
    return name


@pytest.mark.parametrize("way", ["attach", pytest.param("listener", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("typed", "flags"),
    [
        ("gs://{bucket}/run/", []),
        ("gs://{bucket}/run//", []),
        ("gs://{bucket}/runs//one", []),
        ("gs://{bucket}", []),
        ("gs://{bucket}/", []),
        ("gs://{bucket}/" + ODD, []),
        ("{folder}//" + ODD + "//", []),
        ("runs/one", []),
        ("./runs/one/", []),
        ("file://{folder}/run", []),
        ("{folder}/run", ["--pathlib"]),
    ],
)
@pytest.mark.full
def test_a_model_dir_trains_resumes_and_is_restored(launcher, bucket, tmp_path, typed, flags, way):
    model_dir = typed.format(bucket=bucket, folder=tmp_path)
    for last_step in (2, 4):
        output = launcher.run(COUNTER, model_dir, way, f"--steps={last_step}", *flags, cwd=tmp_path)
        assert output.count("trained a step") == 2
    if typed.endswith("//"):  # There stock TensorFlow cannot find even its own saves.
        model_dir = model_dir.rstrip("/")
    run = launcher.stock_view(model_dir, cwd=tmp_path)
    assert (run.steps, run.latest_step) == ([0, 2, 4], 4)
    assert len(run.loss_steps) == 2


@pytest.mark.parametrize("way", ["attach", "listener"])
@pytest.mark.parametrize(
    ("typed", "flags", "remedy"),
    [
        ("gs://bucket/run[1]", [], "Choose a name without"),
        ("run[1]", [], "Choose a name without"),
        ("gs:/bucket/run", [], "Write 'gs://bucket/run'"),
        ("gs://bucket/run", ["--pathlib"], "pathlib drops a slash"),
        ("run", ["--staging_dir=gs://bucket/stage"], "give a folder on a local disk"),
        ("run", ["--staging_dir=run/stage"], "Choose a folder outside it"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(launcher, tmp_path, typed, flags, remedy, way):
    output = launcher.run(COUNTER, typed, way, *flags, cwd=tmp_path, fails=True)
    assert "trained a step" not in output
    assert remedy in output.rpartition("SettingError: ")[2]


@pytest.mark.skipif(OLD_T5, reason="TensorFlow 2.2 has an S3 client, which would go looking for S3")
@pytest.mark.parametrize("way", ["attach", "listener"])
def test_s3_is_refused(launcher, way):
    output = launcher.run(COUNTER, "s3://bucket/run", way, fails=True)
    assert "trained a step" not in output
    assert "Use gs://BUCKET/FOLDER" in output.splitlines()[-1]


@pytest.mark.full
def test_staging_dir_takes_a_tilde_and_spaces(launcher, model_dir, tmp_path):
    flag = "--staging_dir=~/my stage"
    launcher.run(COUNTER, model_dir, "attach", flag, environment={"HOME": str(tmp_path)})
    assert list((tmp_path / "my stage").iterdir())
    assert launcher.stock_view(model_dir).latest_step == 2
