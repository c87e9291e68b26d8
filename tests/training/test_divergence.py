"""Weights that become NaN or infinite never replace the good ones."""

import glob
import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model as pod
from tests.training.support import OUTAGE, Listener, estimator, quick_retry, stored_steps, train
from tfckpt_hooks import CheckpointError, attach, open_run

pytestmark = pytest.mark.tensorflow


def diverging(at, to=math.nan, dtype=tf.float32):
    def model_fn(features, labels, mode):
        step = tf.train.get_global_step()
        weight = tf.Variable(tf.zeros([100], dtype), name="w")
        tf.Variable([0, -math.inf], name="mask")
        large = tf.Variable([1.0, 1.0], name="large")
        tracker = tf.Variable(0.0, name="tracker", trainable=False)
        value = tf.where(step + 1 >= at, to, 1.0)
        updates = [
            weight.assign(tf.cast(tf.pad([value], [[0, 99]]), dtype)),
            tracker.assign(-math.inf),
            large.assign([3e38, 3e38]),  # Their sum overflows.
        ]
        with tf.control_dependencies(updates):
            return tf.estimator.EstimatorSpec(mode, None, tf.constant(0.0), step.assign_add(1))

    return model_fn


@pytest.mark.oldest_stack
@pytest.mark.parametrize(("to", "dtype"), [(math.nan, tf.bfloat16), (-math.inf, tf.float16)])
def test_the_job_stops_and_the_last_finite_step_stays_the_latest(folder, to, dtype):
    listener = Listener()
    with pytest.raises(CheckpointError, match=r"step 6 has NaN or infinity in w\. "):
        train(estimator(folder, diverging(5, to, dtype), keep=1), listener, 100)
    assert tf.train.latest_checkpoint(folder).endswith("-4")
    assert max(stored_steps(folder)) == 4
    (kept,) = [event.path for event in listener.events if event.kind == "set_aside"]
    assert not np.isfinite(float(tf.train.load_variable(kept, "w")[0]))
    with open_run(folder) as run:
        assert (run.status().state, run.verify(finite=True).ok) == ("failed", True)
        assert "diverged" in run.status().error
    assert train(estimator(folder, diverging(99, to, dtype)), Listener(), 7) == [5, 6, 7]


def test_the_last_step_is_checked_and_no_restart_commits_it_from_the_stage(bucket_dir, emulator):
    listener = Listener(retry=quick_retry(deadline=1), shutdown_grace=1)
    down = {2: lambda: (listener.wait(), emulator.set_faults(OUTAGE))}
    with pytest.raises(CheckpointError):
        train(estimator(bucket_dir, diverging(3)), listener, 3, down)
    assert "diverged" in listener.status().error
    emulator.set_faults(None)
    assert train(estimator(bucket_dir, diverging(99)), Listener(), 4) == [3, 4]


@pytest.mark.parametrize("by", ["stock", "ours"])
def test_a_run_that_committed_such_weights_is_found_out_and_repaired(folder, by, log):
    listener = (
        tf.train.CheckpointSaverListener() if by == "stock" else Listener(on_nonfinite="commit")
    )
    train(estimator(folder, diverging(5, math.inf)), listener, 8)
    with open_run(folder) as run:
        found = run.verify(finite=True)
        assert [one.nonfinite for one in found.checkpoints] == [(), (), (), ("w",), ("w",)]
        assert "since even model.ckpt-0, the oldest, has that: mask." in log.text
        assert (found.ok, run.verify().ok) == (False, True)
        assert run.plan_repair(last_finite=True).apply().rolled_back == (6, 8)
    assert tf.train.latest_checkpoint(folder).endswith("-4")


@pytest.mark.oldest_stack
def test_on_a_pod_the_hosts_find_it_in_a_resumed_session(cluster, bucket_dir):
    def model_fn(features, labels, mode, params):
        step, updates = tf.train.get_global_step(), []
        for number, device in enumerate(cluster.devices):
            with tf.device(device):
                weight = tf.get_variable(f"w{number}", [8], initializer=tf.ones_initializer())
                gain = tf.where(features[0] >= 2, math.inf, 1.0) if number == 2 else 1.0
                updates.append(weight.assign(weight * gain))
        with tf.control_dependencies(updates):
            return tf.estimator.tpu.TPUEstimatorSpec(
                mode, None, tf.constant(0.0), step.assign_add(1).op
            )

    model = pod.estimator_on(cluster.addresses, bucket_dir, model_fn, loop=2, every=2)
    listener = attach(model, Listener(route="direct"))
    model.train(pod.batches(), max_steps=2)
    with pytest.raises(CheckpointError, match=r"step 6 has NaN or infinity in w2\. "):
        model.train(pod.batches(), max_steps=100)
    assert stored_steps(bucket_dir) == [0, 2, 4]
    (kept,) = [event.path for event in listener.events if event.kind == "set_aside"]
    assert np.isinf(tf.train.load_variable(kept, "w2")).all()


def test_a_job_that_diverges_at_every_restart_keeps_three_copies(folder):
    for _ in range(4):
        listener = Listener()
        with pytest.raises(CheckpointError, match="diverged"):
            train(estimator(folder, diverging(1)), listener, 2)
    (kept,) = [event.path for event in listener.events if event.kind == "set_aside"]
    indexes = glob.glob(f"{folder}/.tfckpt/aside/*/*.index")
    assert len(indexes) == 3 and f"{kept}.index" in indexes
