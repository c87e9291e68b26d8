"""T5 reads our run: without this package, and with the gin file left on the command line."""

import os
import time

import pytest

from tests.entry_points.launcher import PROGRAMS
from tests.entry_points.tiny_t5 import OLD_T5, OURS, TINY, bind, needs_t5, steps_trained, t5, until
from tfckpt_hooks import open_run
from tfckpt_hooks.testing import Fault, FaultPlan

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
        changed = {r.name for r in emulator.requests() if r.operation in ("write", "delete")}
        assert not [name for name in changed if name.endswith(("/owner", "/checkpoint"))]

    return run


@pytest.mark.full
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
    launcher, model_dir, tmp_path, emulator, monkeypatch
):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    source, adafactor = f"{model_dir}-source", "utils.run.optimizer=@optimize.AdafactorOptimizer"
    launcher.run(*t5(source, TINY, OURS, f"--gin_param={adafactor}"))
    with open_run(source) as run:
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


@pytest.fixture
def copied_run(emulator, our_run, model_dir, monkeypatch):
    """With steps 10 and 20, and a step 30 whose index is not up yet."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    with open_run(our_run) as run:
        run.copy(model_dir, all=True)
    emulator.write(f"{model_dir}/model.ckpt-30.data-00000-of-00001", b"")
    return model_dir


def reading(model_dir, *flags):
    small = [bind("utils.run.batch_size", 8), bind("Bitransformer.decode.max_decode_length", 8)]
    config, quick = (
        f"--gin_file={model_dir}/operative_config.gin",
        bind("RetryPolicy.max_delay", 0.3),
    )
    return t5(model_dir, config, *flags, *small, OURS, quick)


def outage_from(job, emulator, text):
    job.wait_for(text)
    emulator.set_faults(FaultPlan(Fault("error", seconds=4)))


@pytest.mark.every_stack
def test_continuous_eval_lives_through_an_outage_and_records_its_scores(
    launcher, emulator, copied_run
):
    flags = ["--gin_file=eval.gin", bind("utils.run.dataset_split", "validation")]
    flags.append(bind("utils.run.eval_checkpoint_step", None))
    with launcher.running(reading(copied_run, *flags)) as job, open_run(copied_run) as run:
        outage_from(job, emulator, "Restored gs://")
        while not run.checkpoints()[2].scores:
            os.kill(job.pid, 0)  # Raises if it has ended.
            time.sleep(0.2)
    assert "HTTP 503" in job.output()
    with open_run(copied_run) as run:
        assert list(run.checkpoints()[2].scores) == ["eval/tiny_reverse/sequence_accuracy"]
    folder = f"{copied_run}/validation_eval"
    assert len(emulator.read(f"{folder}/tiny_reverse_20_predictions").splitlines()) == 8
    (events,) = emulator.names(f"{folder}/events")
    assert b"sequence_accuracy" in emulator.read(f"gs://bucket/{events}")


@full
@pytest.mark.parametrize(("step", "offered"), [("all", [10, 20]), (29, [20])])
def test_infer_is_offered_only_whole_checkpoints_and_writes_through_an_outage(
    launcher, emulator, copied_run, step, offered
):
    emulator.write(f"{copied_run}/in", b"one two three\r\nfour five six\n")
    flags = ["--gin_file=infer.gin", bind("infer_checkpoint_step", step)]
    flags += [
        bind("input_filename", f"{copied_run}/in"),
        bind("output_filename", f"{copied_run}/out"),
    ]
    with launcher.running(reading(copied_run, *flags)) as job:
        outage_from(job, emulator, "Restored gs://")
        assert job.wait() == 0
    assert "HTTP 503" in job.output()
    outputs = emulator.names(f"{copied_run}/out")
    assert [int(name.rpartition("-")[2]) for name in outputs] == offered
    assert len(emulator.read(f"gs://bucket/{outputs[-1]}").splitlines()) == 2


@full
@pytest.mark.skipif(OLD_T5, reason="this T5 has no gin file for scoring")
def test_scoring_writes_through_an_outage(launcher, emulator, copied_run):
    emulator.write(f"{copied_run}/in", b"one two three\n")
    flags = ["--gin_file=score_from_file.gin", bind("utils.run.eval_checkpoint_step", 20)]
    flags += [bind(f"{name}_filename", f"{copied_run}/in") for name in ("inputs", "targets")]
    flags.append(bind("scores_filename", f"{copied_run}/out"))
    flags.append(bind("save_scores.save_example_text", False))  # Mesh fails at that on a CPU.
    with launcher.running(reading(copied_run, *flags)) as job:
        outage_from(job, emulator, "Restored gs://")
        assert job.wait() == 0
    assert "HTTP 503" in job.output()
    assert float(emulator.read(f"{copied_run}/out.scores")) < 0


@full
def test_init_checkpoint_is_restored_in_parallel(launcher, our_run, model_dir):
    start = bind("utils.run.init_checkpoint", f"{our_run}/model.ckpt-20")
    output = launcher.run(*t5(model_dir, TINY, OURS, start, until(21)))
    assert f"Restored {our_run}/model.ckpt-20" in output
    assert launcher.stock_view(model_dir).weights[20] == launcher.stock_view(our_run).weights[20]
