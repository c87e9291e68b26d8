"""Folders as people type them either give a run that stock TensorFlow restores, or are refused."""

import uuid

import pytest

from tests.entry_points.launcher import PROGRAMS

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
def test_a_model_dir_trains_resumes_and_is_restored(launcher, bucket, tmp_path, typed, flags, way):
    model_dir = typed.format(bucket=bucket, folder=tmp_path)
    for last_step in (2, 4):
        output = launcher.run(COUNTER, model_dir, way, f"--steps={last_step}", *flags, cwd=tmp_path)
        assert output.count("trained a step") == 2
    run = launcher.stock_view(model_dir, cwd=tmp_path)
    assert (run.steps, run.latest_step) == ([0, 2, 4], 4)
    assert len(run.loss_steps) == 2


@pytest.mark.parametrize("way", ["attach", "listener"])
@pytest.mark.parametrize(
    ("typed", "flags", "remedy"),
    [
        ("gs://bucket/run[1]", [], "Choose a name without ["),
        ("run[1]", [], "Choose a name without ["),
        ("gs:/bucket/run", [], "Write 'gs://bucket/run'"),
        ("gs://bucket/run", ["--pathlib"], "pathlib drops a slash"),
        ("s3://bucket/run", [], "Use gs://BUCKET/FOLDER"),
        ("run", ["--staging_dir=gs://bucket/stage"], "give a folder on a local disk"),
        ("run", ["--staging_dir=run/stage"], "Choose a folder outside it"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(
    emulator, launcher, tmp_path, typed, flags, remedy, way
):
    # TensorFlow 2.2 has an S3 client, which may ask before the listener is called.
    s3 = {
        "S3_ENDPOINT": emulator.url[len("http://") :],
        "S3_USE_HTTPS": "0",
        "AWS_ACCESS_KEY_ID": "emulator",
        "AWS_SECRET_ACCESS_KEY": "emulator",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    output = launcher.run(COUNTER, typed, way, *flags, cwd=tmp_path, environment=s3, fails=True)
    assert "trained a step" not in output
    assert remedy in output.splitlines()[-1]


def test_staging_dir_takes_a_tilde_and_spaces(launcher, model_dir, tmp_path):
    flag = "--staging_dir=~/my stage"
    launcher.run(COUNTER, model_dir, "attach", flag, environment={"HOME": str(tmp_path)})
    assert list((tmp_path / "my stage").iterdir())
    assert launcher.stock_view(model_dir).latest_step == 2
