"""Waits that have a limit, and slow work that must not be taken for a hang."""

import threading

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    input_fn,
    quick_retry,
    train,
)
from tfckpt_hooks import CheckpointError, RateLimit, attach
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.training.snapshot.snapshot import Snapshot

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda *args: released.wait(120)
    released.set()


@pytest.mark.full
def test_a_disk_that_hangs_in_a_write_is_reported_and_given_up_on(folder, monkeypatch, hang):
    listener = Listener(retry=quick_retry(deadline=4))

    def hang_disk():
        listener.wait()
        monkeypatch.setattr(Disk, "make_folder", lambda *_, **__: hang())

    with pytest.raises(CheckpointError, match="step 2 is in its staging phase"):
        train(estimator(folder), listener, 4, {1: hang_disk})
    assert_exact(folder, [0])


@pytest.mark.full
def test_a_disk_that_hangs_while_a_save_waits_for_room_is_given_up_on(folder, monkeypatch, hang):
    listener, answers = Listener(retry=quick_retry(deadline=1)), [(0, 10**9)] * 3

    def fill_disk():
        listener.wait()
        monkeypatch.setattr(
            Disk, "space", lambda *_: answers.pop() if answers else hang() and 1 / 0
        )

    with pytest.raises(CheckpointError, match="step 2 is in its staging phase"):
        train(estimator(folder), listener, 4, {1: fill_disk})


@pytest.mark.full
def test_a_hung_restore_is_reported_and_given_up_on(folder, monkeypatch, hang):
    train(estimator(folder), Listener(), 2)
    monkeypatch.setattr(tf.train.Saver, "restore", hang)
    with pytest.raises(CheckpointError, match=r"a session is starting from .*ckpt-2"):
        train(estimator(folder), Listener(retry=quick_retry(deadline=2, stall_timeout=2)), 4)


def test_a_slow_upload_still_drains_after_training_raises(folder):
    listener = Listener(shutdown_grace=2, rate=RateLimit(bytes_per_second="200 kB/s"))
    with pytest.raises(ZeroDivisionError):
        train(estimator(folder, counter_model(100_000)), listener, 4, {1: lambda: 1 / 0})
    assert_exact(folder, [0])


@pytest.mark.parametrize(
    ("error", "message", "lost"),
    [
        (tf.errors.ResourceExhaustedError, "step 0 cannot be fetched from shard 0", [0]),
        (tf.errors.AbortedError, "2 snapshots in a row were lost", [0, 2]),
    ],
)
def test_training_does_not_go_on_losing_every_snapshot(folder, monkeypatch, error, message, lost):
    def fail(*args, **kwargs):
        raise error(None, None, "from the worker")

    monkeypatch.setattr(Snapshot, "run", fail)
    listener = Listener(route="gather")
    with pytest.raises(CheckpointError, match=message):
        train(estimator(folder), listener, 1000)
    assert listener.steps("lost") == lost


@pytest.mark.every_stack
def test_an_outage_while_the_graph_is_built_is_not_taken_for_a_finished_run(folder):
    failures = [tf.errors.AbortedError(None, None, "All 10 retry attempts failed")] * 2

    def read_vocabulary():
        if failures:
            raise failures.pop()

    config = tf.estimator.tpu.RunConfig(model_dir=folder, save_checkpoints_steps=2)
    model = tf.estimator.tpu.TPUEstimator(
        counter_model(extra=read_vocabulary), config=config, use_tpu=False, train_batch_size=1
    )
    attach(model, Listener())
    model.train(input_fn, max_steps=2)
    assert_exact(folder, [0, 2])


@pytest.mark.every_stack
def test_max_steps_is_judged_without_a_read_that_holds_the_gil(folder, monkeypatch):
    train(estimator(folder), Listener(), 2)
    model, script, reads = estimator(folder), Script(), []
    monkeypatch.setattr(tf.train, "NewCheckpointReader", reads.append)
    attach(model, Listener())
    model.train(input_fn, [script], max_steps=3)
    assert (reads, script.trained) == ([], [3])
