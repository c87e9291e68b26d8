"""`--step best`."""

import pytest

from tests.cli.runs import Folder
from tests.cli.test_tending import beat
from tfckpt_hooks import open_run

RULE = {"keep_last": 2, "rules": {"keep_best": 1, "metric": "f1", "mode": "max"}}


@pytest.fixture
def scored(place):
    place.add_run(1, 2, 3, 4, 5)
    with open_run(place.url) as run:
        for step, f1, loss in [(1, 0.1, 2), (2, 0.9, 3), (3, 0.9, 1), (4, "nan", 4)]:
            run.score(step, {"f1": f1, "loss": loss})
    return place


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ([], 2),
        (["--mode", "min"], 1),
        (["--metric", "f1"], 2),
        (["--metric", "loss"], 3),
        (["--metric", "loss", "--mode", "max"], 4),
    ],
)
def test_the_flags_override_the_runs_own_rule(tfckpt, scored, tmp_path, flags, step):
    beat(scored, retention=RULE)
    result = tfckpt("pull", scored, tmp_path / "out", "--step", "best", *flags)
    assert Folder(tmp_path / "out").steps() == [step]
    assert f"The best is step {step}" in result.err and "scored of 5" in result.err


def test_every_command_with_a_step_takes_it(tfckpt, scored, tmp_path):
    beat(scored, retention=RULE)
    for command, *rest in [["verify"], ["show"], ["repair"], ["export", tmp_path / "exported"]]:
        result = tfckpt(command, scored, *rest, "--step", "best")
        assert result.status != 2 and "The best is step 2" in result.err
    assert Folder(tmp_path / "exported").steps() == [2]
    assert tfckpt("pin", scored, "best").out == "Step 2 is pinned.\n"
    tfckpt("copy", scored, tmp_path / "copy", "--all")
    for flags, step in [(["--metric", "loss"], 3), (["--metric", "f1", "--mode", "min"], 1)]:
        tfckpt("push", tmp_path / "copy", tmp_path / f"{step}", "--step", "best", *flags)
        assert Folder(tmp_path / f"{step}").steps() == [step]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "best"], "no rule for its best checkpoint. Give --metric: f1, loss"),
        (["--step", "best", "--metric", "f1"], "Say which way 'f1' is better"),
        (["--step", "best", "--metric", "em"], "No checkpoint has a score named 'em'"),
        (["--step", "2", "--metric", "loss"], "go with --step best"),
    ],
)
def test_it_never_guesses(tfckpt, scored, flags, message):
    result = tfckpt("show", scored, *flags)
    assert result.status == 2 and message in result.err


def test_a_checkpoint_that_is_named_best_is_meant_by_that_word(tfckpt, folder):
    folder.add_run(1, 2)
    assert "has a score yet" in tfckpt("show", folder, "--step", "best").err
    for name in [name for name in folder.names() if name.startswith("model.ckpt-1.")]:
        folder.write(name.replace("model.ckpt-1", "best"), folder.read(name))
    assert tfckpt("pin", folder, "best").out == "best is pinned.\n"
