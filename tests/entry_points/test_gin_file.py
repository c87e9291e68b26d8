"""The gin file takes effect through every way into T5's training, or the job stops."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.entry_points.launcher import PROGRAMS, ROOT, TINY_T5
from tests.entry_points.tiny_t5 import (
    MAIN,
    OLD_T5,
    OURS,
    TINY,
    bind,
    needs_t5,
    our_traces,
    steps_committed,
    steps_trained,
    t5,
)

pytestmark = [pytest.mark.tensorflow, needs_t5]
full = pytest.mark.full

OUR_FILE = ROOT / "gin" / "staged_gcs.gin"
LARGE_POD = f"--gin_file={ROOT / 'gin' / 'large_pod.gin'}"
CONSOLE_SCRIPT = (Path(sys.executable).with_name("t5_mesh_transformer"),)
MESH_MAIN = ("-m", "mesh_tensorflow.transformer.main")
MODEL_API = [
    "--use_model_api",
    "--mixture_or_task=tiny_reverse",
    "--train_steps=20",
    bind("MtfModel.save_checkpoints_steps", 10),
    bind("MtfModel.learning_rate_schedule", 0.1),
    "--gin_param=MtfModel.optimizer=@optimize.SgdOptimizer",
    *(
        [bind("MtfModel.batch_size", 8), bind("MtfModel.sequence_length", 8)]
        if OLD_T5
        else ["--batch_size=8", "--input_sequence_length=8", "--target_sequence_length=8"]
    ),
]

either_order = pytest.mark.parametrize(
    "gin_files", [(OURS, TINY), pytest.param((TINY, OURS), marks=full)], ids=["first", "last"]
)


@pytest.fixture
def assert_ours(emulator, launcher, model_dir):
    def check(output, steps=(0, 10, 20)):
        assert steps_trained(output) == 20
        assert steps_committed(output) == list(steps)
        run = launcher.stock_view(model_dir)
        assert (run.steps, run.latest_step) == (list(steps), steps[-1])
        assert our_traces(emulator.read(f"{model_dir}/operative_config.gin")) == []
        return run

    return check


@full
@either_order
@pytest.mark.parametrize("program", [MAIN, CONSOLE_SCRIPT], ids=["module", "console_script"])
def test_it_takes_effect_in_t5s_program(launcher, model_dir, assert_ours, program, gin_files):
    assert_ours(launcher.run(*t5(model_dir, *gin_files, program=program)))


@either_order
@pytest.mark.full
def test_it_takes_effect_with_use_model_api(launcher, model_dir, assert_ours, gin_files):
    assert_ours(launcher.run(*t5(model_dir, *gin_files, *MODEL_API, "--mode=train")))


@full
@either_order
def test_it_takes_effect_in_meshs_program(launcher, model_dir, assert_ours, gin_files):
    t5s_files = metadata.distribution("t5").locate_file("t5/models/gin")
    flags = [f"--gin_location_prefix={t5s_files}", *gin_files]
    assert_ours(launcher.run(*t5(model_dir, *flags, program=MESH_MAIN)))


@full
def test_it_takes_effect_in_mtf_model_train(launcher, model_dir, assert_ours):
    program = PROGRAMS / "mtf_model.py"
    assert_ours(launcher.run(program, model_dir, "-", TINY_T5 / "tiny.gin", OUR_FILE))


@full
def test_it_takes_effect_in_mtf_model_finetune(launcher, model_dir, our_run, assert_ours):
    output = launcher.run(PROGRAMS / "mtf_model.py", model_dir, our_run, OUR_FILE)
    run = assert_ours(output, steps=(20, 30, 40))
    assert run.weights[20] == launcher.stock_view(our_run).weights[20]


@full
def test_finetuning_with_use_model_api_is_broken_in_stock_t5(launcher, model_dir, our_run):
    flags = [TINY, *MODEL_API, "--mode=finetune", f"--pretrained_model_dir={our_run}"]
    output = launcher.run(*t5(model_dir, *flags), installed=False, fails=True)
    assert "finetune() got an unexpected keyword argument 'steps'" in output


@pytest.mark.full
def test_the_large_pod_file_has_tensorflow_write_the_shards(
    emulator, launcher, model_dir, assert_ours
):
    assert_ours(launcher.run(*t5(model_dir, TINY, LARGE_POD)))
    writes = [r for r in emulator.requests() if (r.client, r.operation) == ("tensorflow", "write")]
    assert any("/.tfckpt/" in request.name for request in writes)


@full
def test_save_graph_can_be_turned_off(launcher, model_dir, assert_ours):
    no_graph = bind("StagedCheckpointListener.save_graph", False)
    run = assert_ours(launcher.run(*t5(model_dir, TINY, OURS, no_graph)))
    assert [name for name in run.files if name.endswith((".meta", ".pbtxt"))] == []
    assert run.loss_steps
    assert not run.has_graph_event


@pytest.mark.every_stack
@pytest.mark.parametrize("gin_file", [OURS, LARGE_POD], ids=["staged_gcs", "large_pod"])
@pytest.mark.parametrize("flags", [[], ["--skip_all_gin_unknowns"]], ids=["plain", "skip_unknowns"])
def test_the_job_stops_when_the_package_is_missing(launcher, model_dir, gin_file, flags):
    if flags and OLD_T5:
        pytest.skip("this T5 has no such flag")
    output = launcher.run(*t5(model_dir, TINY, gin_file, *flags), installed=False, fails=True)
    assert steps_trained(output) == 0
    assert "tfckpt_hooks" in output[output.rindex("Error: ") :]


def test_a_nonsense_setting_stops_the_job_and_is_named(launcher, model_dir):
    nonsense = bind("RetryPolicy.deadline", "soon")
    output = launcher.run(*t5(model_dir, TINY, OURS, nonsense), fails=True)
    assert steps_trained(output) == 0
    assert "deadline" in output[output.rindex("SettingError: ") :]
