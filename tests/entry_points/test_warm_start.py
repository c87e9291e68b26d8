"""Real T5 says how its first checkpoint fits, and the remedies that it gives work."""

import re

import pytest

from tests.entry_points.launcher import PROGRAMS, ROOT, TINY_T5
from tests.entry_points.test_tpu import pod  # noqa: F401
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

pytestmark = [pytest.mark.tensorflow, needs_t5]
full = pytest.mark.full
needs_tpu_vm = pytest.mark.skipif(OLD_T5, reason="its TensorFlow is older than TPU VMs")
OLDER_NORMS = [bind("LayerStack.norm_epsilon", 1e-6), bind("LayerStack.dropout_rate", 0.0)]
ADAFACTOR = "--gin_param=utils.run.optimizer=@optimize.AdafactorOptimizer"
ALL_LOADED = "loaded 25 of 25 trainable weights"


@pytest.fixture(scope="module")
def older_run(launcher):
    launcher.run(*t5("gs://bucket/older", TINY, *OLDER_NORMS, ADAFACTOR, until(20)))
    return "gs://bucket/older"


def fine_tune(model_dir, source, *flags):
    start = bind("utils.run.init_checkpoint", f"{source}/model.ckpt-20")
    return t5(model_dir, TINY, OURS, start, until(22), *flags)


def remedy_in(output):
    bindings = re.search(r"gin bindings: (.*?)\. To go on", output)[1]
    return [f"--gin_param={binding}" for binding in bindings.split("; ")]


def assert_remedy_works(launcher, emulator, model_dir, command):
    output = launcher.run(*command, fails=True, cwd=ROOT)
    assert "SettingError" in output
    assert all(re.fullmatch(r"\w+/(command.*)?", name) for name in emulator.names(model_dir))
    output = launcher.run(*command, *remedy_in(output), cwd=ROOT)
    assert ALL_LOADED in output
    assert "weights are left" not in output
    assert steps_committed(output)[0] == 20


def test_newer_norm_names_stop_the_job_until_the_remedy(launcher, emulator, model_dir, our_run):
    assert_remedy_works(launcher, emulator, model_dir, fine_tune(model_dir, our_run, *OLDER_NORMS))


@full
@pytest.mark.parametrize("tpu", [None, pytest.param("local", marks=needs_tpu_vm), "pod"])
def test_so_do_older_ones_despite_an_operative_config(
    launcher, emulator, model_dir, our_run, older_run, tpu, request
):
    addresses = request.getfixturevalue("pod").addresses if tpu == "pod" else []
    flags = [*on_tpu(addresses), *data_in_bucket(streamed=False)] if tpu else []
    command = fine_tune(model_dir, older_run, *flags)
    command.insert(command.index(TINY), f"--gin_file={our_run}/operative_config.gin")
    assert_remedy_works(launcher, emulator, model_dir, command)


@full
def test_warn_goes_on_and_a_resume_is_not_judged(launcher, model_dir, older_run):
    warn = bind("StagedCheckpointListener.on_mismatch", "warn")
    output = launcher.run(*fine_tune(model_dir, older_run, warn))
    assert "loaded 18 of 25" in output
    assert "7 of the model's weights are left fresh" in output
    output = launcher.run(*fine_tune(model_dir, older_run, until(24)))
    assert "Warm start from" not in output
    assert steps_committed(output) == [24]


@full
def test_more_layers_untied_logits_and_another_optimizer_train(launcher, model_dir, our_run):
    untied = bind("Unitransformer.shared_embedding_and_softmax_weights", False)
    output = launcher.run(*fine_tune(model_dir, our_run, bind("num_layers", 2), untied, ADAFACTOR))
    assert "loaded 25 of 47" in output
    assert "left unused" not in output


@full
@pytest.mark.skipif(OLD_T5, reason="this mesh-tensorflow has no filter")
def test_norms_that_a_filter_leaves_out_are_no_mistake(launcher, model_dir, older_run):
    only = bind("tpu_estimator_model_fn.init_variable_filter", "Attention|global_step")
    assert "loaded 12 of 25" in launcher.run(*fine_tune(model_dir, older_run, only))


@full
def test_mtf_model_finetune_says_how_it_fits(launcher, model_dir, older_run):
    gin_files = [TINY_T5 / "tiny.gin", ROOT / "gin" / "staged_gcs.gin"]
    assert ALL_LOADED in launcher.run(PROGRAMS / "mtf_model.py", model_dir, older_run, *gin_files)


@full
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (OLDER_NORMS, ["final_layer_norm/scale not found", "LayerStack.norm_epsilon = None"]),
        ([bind("d_ff", 8)], ["wi/kernel is (16, 8) in the model", "wo/kernel is (8, 16) in the"]),
        ([bind("get_variable_dtype.master_dtype", "float32")], ["q is float32 in the model but b"]),
    ],
    ids=["names", "shapes", "dtypes"],
)
def test_a_changed_model_gets_one_message_of_stocks_type(
    launcher, emulator, model_dir, tmp_path, our_run, change, words
):
    def last_error(*flags):
        output = launcher.run(*t5(folder, TINY, *flags, *change, until(30)), fails=True)
        return re.findall(r"(?m)^tensorflow\S+\.(\w+Error): (.*)", output)[-1]

    folder = tmp_path / "copy"
    emulator.download(our_run, folder)
    kind, message = last_error(OURS)
    assert kind == last_error()[0]
    assert all(text in message for text in words)
