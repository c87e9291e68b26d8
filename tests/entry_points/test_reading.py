"""T5 reads our run: without this package, and with the gin file left on the command line."""

import pytest

from tests.entry_points.launcher import PROGRAMS
from tests.entry_points.tiny_t5 import OLD_T5, OURS, bind, needs_t5, steps_trained, t5
from tfckpt_hooks import open_run

pytestmark = [pytest.mark.tensorflow, needs_t5]
full = pytest.mark.full


@pytest.fixture(params=["without_the_package", pytest.param("with_the_gin_file", marks=full)])
def read(request, emulator, launcher, our_run):
    """Runs T5 on the operative config, and checks that our writer stayed out of it."""
    installed = request.param == "with_the_gin_file"

    def run(*flags):
        emulator.requests(clear=True)
        flags = [f"--gin_file={our_run}/operative_config.gin", *flags]
        if installed:
            flags.append(OURS)
        small = [bind("utils.run.batch_size", 8), bind("Bitransformer.decode.max_decode_length", 8)]
        launcher.run(*t5(our_run, *flags, *small), installed=installed)
        assert {request.client for request in emulator.requests()} == {"tensorflow"}

    return run


def test_eval_finds_every_checkpoint_after_step_0(read, tmp_path):
    read(
        "--gin_file=eval.gin",
        bind("utils.run.dataset_split", "validation"),
        bind("utils.run.eval_summary_dir", str(tmp_path)),
    )
    found = {path.name for path in tmp_path.glob("*_predictions")}
    assert found == {"tiny_reverse_10_predictions", "tiny_reverse_20_predictions"}


@full
def test_infer_decodes_each_line(read, tmp_path):
    (tmp_path / "in").write_text("one two three\nfour five six\n")
    read(
        "--gin_file=infer.gin",
        bind("infer_checkpoint_step", 20),
        bind("input_filename", str(tmp_path / "in")),
        bind("output_filename", str(tmp_path / "out")),
    )
    assert len((tmp_path / "out-20").read_text().splitlines()) == 2


@full
def test_export_writes_a_saved_model(read, tmp_path):
    flags = [bind("utils.run.mode", "export"), bind("utils.run.export_path", str(tmp_path))]
    if OLD_T5:  # Its export fails on the pair of vocabularies that its training uses.
        flags.append("--gin_param=utils.run.vocabulary=@tiny_vocabulary()")
    read(*flags)
    assert list(tmp_path.glob("*/saved_model.pb"))
    assert list(tmp_path.glob("*/variables/variables.index"))


@full
def test_finetuning_needs_no_package(launcher, our_run, model_dir):
    output = launcher.run(PROGRAMS / "mtf_model.py", model_dir, our_run, installed=False)
    assert steps_trained(output) == 20
    assert launcher.stock_view(model_dir).weights[20] == launcher.stock_view(our_run).weights[20]


@full
def test_t5_fine_tunes_from_an_export_without_slots(
    launcher, our_run, model_dir, tmp_path, emulator, monkeypatch
):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    with open_run(our_run) as run:
        slots = {tensor.name for tensor in run.tensors() if tensor.is_slot}
        exported = run.export(tmp_path / "export", slots=False).tensors
    assert slots and not [name for name in exported if "slot" in name]
    output = launcher.run(
        PROGRAMS / "mtf_model.py", model_dir, tmp_path / "export", installed=False
    )
    assert steps_trained(output) == 20
    with open_run(model_dir) as run:
        run.export(tmp_path / "start", 20, slots=False)
    data = "model.ckpt-20.data-00000-of-00001"
    assert (tmp_path / "start" / data).read_bytes() == (tmp_path / "export" / data).read_bytes()
