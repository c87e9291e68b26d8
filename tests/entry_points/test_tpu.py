"""T5's own program with --tpu, on the pretend TPU: real workers, and one gin file of ours."""

import os
import re
import signal

import pytest

from tests.entry_points.launcher import ROOT
from tests.entry_points.tiny_t5 import (
    FALLING_RATE,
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
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = [pytest.mark.tensorflow, needs_t5]

LARGE_POD = f"--gin_file={ROOT / 'gin' / 'large_pod.gin'}"


@pytest.fixture(scope="module")
def pod(lasting_emulator, tmp_path_factory):
    from tests.training.cluster import Cluster

    hidden = tmp_path_factory.mktemp("hidden")
    options = {"processes": 1, "modules": ["tensorflow_text"], "long_retries": True}
    log = tmp_path_factory.mktemp("workers") / "log"
    with Cluster(lasting_emulator, hidden, 2, log=log, **options) as cluster:
        yield cluster


def on_pod(pod, model_dir, *flags, streamed=True):
    return t5(model_dir, TINY, *flags, *on_tpu(pod.addresses), *data_in_bucket(streamed))


def summary_steps(emulator, model_dir, folder):
    import tensorflow.compat.v1 as tf

    emulator.download(model_dir, folder)
    paths = sorted(folder.glob("events.out.tfevents.*"))
    events = (event for path in paths for event in tf.train.summary_iterator(str(path)))
    return [
        e.step for e in events for v in e.summary.value if "loss" in v.tag and v.HasField("tensor")
    ]


def test_t5_keeps_every_step_checkpoint_and_summary_through_an_outage(
    pod, emulator, launcher, model_dir, tmp_path
):
    """The outage is longer than the outfeed is deep, and lasts until the last step is staged."""
    saves = [0, 100, 200, 300]
    flags = [
        LARGE_POD,
        until(saves[-1]),
        bind("utils.run.save_checkpoints_steps", saves[1]),
        bind("tpu_estimator_model_fn.tpu_summaries", not OLD_T5),  # Broken in its mesh.
        bind("RetryPolicy.max_delay", "0.5s"),
    ]
    emulator.set_faults(FaultPlan(Fault("error", name=r"ckpt-[1-9]")))
    passes_before = pod.graph_passes()
    with launcher.running(on_pod(pod, model_dir, *flags, streamed=False), cwd=ROOT) as job:
        job.wait_for("Enqueue next")
        emulator.set_faults(FaultPlan(Fault("error")))
        job.wait_for(f"step {saves[-1]} staged")
        emulator.set_faults(None)
        assert job.wait() == 0
    assert "new session will be created" not in job.output()
    if OLD_T5 and "Saving checkpoints for 100 " not in job.output():
        saves.remove(100)  # Its saver hook goes by the step from before each loop.
    assert steps_committed(job.output()) == [saves[-1], *saves[:-1]]
    assert 8 <= pod.graph_passes() - passes_before <= 14
    run = launcher.stock_view(model_dir)
    assert (run.steps, run.latest_step) == (saves, saves[-1])
    assert len(set(run.weights.values())) == len(saves)
    if not OLD_T5:
        assert len(summary_steps(emulator, model_dir, tmp_path)) == saves[-1]


@pytest.mark.full
@pytest.mark.skipif(OLD_T5, reason="this mesh-tensorflow cannot resume its input")
def test_t5_stopped_and_killed_ends_with_the_weights_of_an_unbroken_stock_run(
    pod, emulator, launcher, model_dir
):
    flags = [
        bind("utils.run.checkpoint_input_pipeline", True),
        *FALLING_RATE,
        bind("utils.run.iterations_per_loop", 5),
        bind("utils.run.save_checkpoints_steps", 200),
        bind("mesh_train_dataset_fn.shuffle", False),
        bind("get_variable_dtype.master_dtype", "float32"),  # Or a restore would round the slices.
    ]
    broken, unbroken = model_dir, f"{model_dir}-stock"
    launcher.run(*on_pod(pod, broken, OURS, *flags, until(5)), cwd=ROOT)
    for name in emulator.names(f"{broken}/"):
        url = f"gs://bucket/{name}"
        emulator.write(url.replace(broken, unbroken), emulator.read(url))
    passes_before = pod.graph_passes()
    launcher.run(*on_pod(pod, unbroken, *flags, until(900)), cwd=ROOT, installed=False)
    stocks_passes = pod.graph_passes() - passes_before

    command = on_pod(pod, broken, LARGE_POD, *flags, until(900))
    with launcher.running(command, cwd=ROOT) as job:
        job.wait_for("Enqueue next")
        os.kill(job.pid, signal.SIGTERM)
        assert job.wait() == 143
    (stopped_at,) = steps_committed(job.output())
    regular = stopped_at + 200 - (stopped_at - 5) % 200  # As if it had not been stopped.
    with launcher.running(command, cwd=ROOT) as job:
        job.wait_for(f"step {regular} staged")
    passes_before = pod.graph_passes()
    output = launcher.run(*command, bind("StagedCheckpointListener.snapshot", False), cwd=ROOT)
    assert pod.graph_passes() - passes_before <= stocks_passes
    assert int(re.findall(r"from \S+/input.ckpt-(\d+)", output)[0]) >= regular
    assert launcher.stock_view(broken).weights[900] == launcher.stock_view(unbroken).weights[900]
