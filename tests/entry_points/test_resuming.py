"""T5 goes on from the right step, whoever wrote it and however the last job ended."""

import pytest

from tests.entry_points.tiny_t5 import (
    OLD_T5,
    OURS,
    TINY,
    bind,
    needs_t5,
    steps_committed,
    steps_trained,
    t5,
    until,
)
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = [pytest.mark.tensorflow, needs_t5]
full = pytest.mark.full
needs_new_mesh = pytest.mark.skipif(OLD_T5, reason="this mesh-tensorflow has no such setting")


@pytest.fixture
def killed_run(emulator, launcher, model_dir):
    """Step 20 is in the stage only."""
    emulator.set_faults(FaultPlan(Fault("error", name="ckpt-20")))
    launcher.kill_at("step 20 staged", *t5(model_dir, TINY, OURS))
    emulator.set_faults(None)
    assert not emulator.names(f"{model_dir}/model.ckpt-20")
    return model_dir


@full
def test_a_run_moves_from_stock_to_ours_and_back(launcher, model_dir):
    weights = {}
    for last_step, flags in [(10, []), (20, [OURS]), (30, [])]:
        command = t5(model_dir, TINY, *flags, until(last_step))
        output = launcher.run(*command, installed=bool(flags))
        assert steps_trained(output) == 10
        assert steps_committed(output) == ([last_step] if flags else [])
        run = launcher.stock_view(model_dir)
        assert run.latest_step == last_step
        assert weights.items() < run.weights.items()
        weights = run.weights


@full
def test_init_checkpoint_gives_the_first_weights(launcher, model_dir, our_run):
    start = bind("utils.run.init_checkpoint", f"{our_run}/model.ckpt-10")
    output = launcher.run(*t5(model_dir, TINY, OURS, start))
    assert steps_committed(output) == [10, 20]
    assert launcher.stock_view(model_dir).weights[10] == launcher.stock_view(our_run).weights[10]


@full
def test_a_staged_last_step_is_committed_and_not_trained_again(launcher, killed_run):
    output = launcher.run(*t5(killed_run, TINY, OURS))
    assert steps_trained(output) == 0
    assert launcher.stock_view(killed_run).latest_step == 20


@needs_new_mesh
@pytest.mark.full
def test_skip_seen_data_counts_a_staged_step(launcher, killed_run):
    skip = bind("utils.run.skip_seen_data", True)
    output = launcher.run(*t5(killed_run, TINY, OURS, skip, until(30)))
    assert "Skipping 20 steps of data" in output
    assert steps_trained(output) == 10
    assert launcher.stock_view(killed_run).steps == [0, 10, 20, 30]


@full
@needs_new_mesh
def test_the_input_pipeline_is_saved_and_restored(launcher, model_dir):
    command = t5(model_dir, TINY, OURS, bind("utils.run.checkpoint_input_pipeline", True))
    launcher.run(*command, until(10))
    output = launcher.run(*command, until(20))
    assert f"Restoring parameters from {model_dir}/input.ckpt-10" in output
    assert steps_trained(output) == 10
    assert launcher.stock_view(model_dir).steps == [0, 10, 20]
