"""Training on each kind of bucket, with TensorBoard's own reader following."""

import contextlib

import pytest
import tensorflow.compat.v1 as tf

from tests import trust
from tests.training.support import (
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    input_fn,
    train,
)
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.testing import Emulator

pytestmark = pytest.mark.tensorflow
_WEEK = 7 * 86400
_RUN = "gs://bucket/run"


@pytest.fixture
def bucket_with(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(**features):
            emulator = stack.enter_context(Emulator(tmp_path / "gcs", name_interval=0, **features))
            for variable, value in emulator.environment().items():
                monkeypatch.setenv(variable, value)
            stack.enter_context(trust.trusting(emulator))
            return emulator

        yield start


def test_a_week_under_soft_delete_bills_no_more_than_stock(bucket_with):
    """A step stands for three hours. Summaries are sent at each, and weights saved once a day."""
    emulator, steps = bucket_with(soft_delete_seconds=_WEEK), 56
    billed = {}
    for name in ("stock", "ours"):
        run, listener = f"gs://bucket/{name}", Listener(retire_grace=0)
        model = estimator(run, counter_model(size=100_000), every=8, keep=2)

        def pass_time(run=run, listener=listener):
            tf.summary.FileWriterCache.get(run).flush()
            listener.wait()
            emulator.advance(_WEEK / steps)

        if name == "ours":
            attach(model, listener)
        model.train(
            input_fn, [Script(dict.fromkeys(range(1, steps + 1), pass_time))], max_steps=steps
        )
        billed[name] = emulator.billable_bytes(f"{run}/")
    assert billed["ours"] <= billed["stock"]
    files = [f"gs://bucket/{name}" for name in emulator.names("gs://bucket/ours/events")]
    assert max(emulator.describe(url).get("componentCount", 1) for url in files) > 1
    assert emulator.billable_bytes("gs://bucket/ours/events") == sum(
        len(emulator.read(u)) for u in files
    )
    ours, heartbeat = "gs://bucket/ours/.tfckpt/", "gs://bucket/ours/.tfckpt/status"
    assert len(emulator.read(heartbeat)) < 1000  # Their number depends on this machine's speed.
    by_the_clock = emulator.billable_bytes(heartbeat) + emulator.billable_bytes(f"{ours}journal/")
    assert emulator.billable_bytes(ours) - by_the_clock < 500
    assert emulator.billable_bytes(f"{ours}journal/") < 100_000  # Only a small one is rewritten.


@pytest.mark.parametrize("route", ["local", "direct"])
@pytest.mark.parametrize("feature", ["versioning", "hierarchical", "autoclass"])
def test_nothing_of_ours_stays_behind(bucket_with, feature, route):
    emulator = bucket_with(**{feature: True})
    run = f"{_RUN}-{feature}-{route}"
    for last in (4, 8):
        train(estimator(run, counter_model(size=50_000), keep=2), Listener(route=route), last)
        emulator.advance(40 * 86400)
    assert_exact(run, [6, 8])
    # TensorFlow's own client renames what it writes, and that leaves a noncurrent copy.
    if (feature, route) != ("versioning", "direct"):
        assert emulator.billable_bytes(f"{run}/.tfckpt/parts/") == 0
    assert emulator.billable_bytes(f"{run}/.tfckpt/tmp/") == 0
    if feature == "hierarchical":
        assert len(emulator.folders(f"{run}/.tfckpt/parts/")) == 1


def test_a_bucket_that_holds_every_object_is_refused_before_step_1(bucket_with):
    bucket_with(default_hold=True)
    script = Script()
    with pytest.raises(CheckpointError, match="hold or a retention period on every new object"):
        train(estimator(f"{_RUN}-held"), Listener(), 2, hooks=[script])
    assert script.trained == []


def test_retention_passes_over_a_step_under_a_hold(bucket_dir, emulator):
    train(estimator(bucket_dir, keep=1), Listener(), 2)
    emulator.update(f"{bucket_dir}/model.ckpt-2.meta", temporaryHold=True)
    train(estimator(bucket_dir, keep=1), Listener(), 6)
    assert_exact(bucket_dir, [2, 6])


def test_tensorboard_follows_a_live_run(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, listener, seen = folder, Listener(), []
    reader = EventAccumulator(run)

    def look():
        listener._trainer.job._background.sender.send(30)
        seen.append(reader.Reload().Scalars("loss")[-1].step)

    train(estimator(run), listener, 10, dict.fromkeys([4, 7, 10], look))
    assert len(set(seen)) == 3
    assert reader.Graph().node
