"""`evaluate` and `predict` whose data cannot be read for longer than TensorFlow tries."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import Listener, needs_short_retries, quick_retry
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = [pytest.mark.tensorflow, needs_short_retries]
COUNT = 30


def model_fn(features, labels, mode, params):
    tf.get_variable("w", [], initializer=tf.zeros_initializer())
    numbers = features["n"]
    return tf.estimator.tpu.TPUEstimatorSpec(
        mode,
        predictions={"n": numbers},
        loss=tf.constant(0.0),
        eval_metrics=(lambda n: {"mean": tf.metrics.mean(n)}, [numbers]),
    )


def numbers(params, change=lambda n: n):
    batches = model.from_many_files().take(COUNT).batch(1, drop_remainder=True)
    return batches.map(lambda n: {"n": change(n)})


@pytest.fixture(
    params=["tpu vm", *(pytest.param(p, marks=pytest.mark.full) for p in ("cpu", "pod"))]
)
def estimator(request, bucket_dir):
    addresses = request.getfixturevalue("cluster").addresses if request.param == "pod" else []
    sizes = {"eval_batch_size": 2 * max(1, len(addresses)), "use_tpu": request.param != "cpu"}
    sizes["predict_batch_size"] = sizes["eval_batch_size"]
    return model.estimator_on(addresses, bucket_dir, model_fn, loop=2, every=2, **sizes)


def fail_the_tenth_file(emulator, **how):
    emulator.set_faults(FaultPlan(Fault("error", name="numbers-10.txt", **how)))


def test_both_start_over_and_give_each_example_once(estimator, emulator, log):
    attach(estimator, Listener())
    fail_the_tenth_file(emulator, times=6)
    assert [one["n"] for one in estimator.predict(numbers)] == list(range(COUNT))
    assert "its input starts over" in log.text
    log.clear()
    fail_the_tenth_file(emulator, times=6)
    assert estimator.evaluate(numbers, steps=COUNT)["mean"] == (COUNT - 1) / 2
    assert "its input starts over" in log.text


@pytest.mark.parametrize("estimator", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "change",
    [
        lambda n: n + tf.random.uniform([], 0, 10**9, tf.int64),
        pytest.param(
            lambda n: tf.reshape(tf.py_func(abs, [n], tf.int64), [1]), marks=pytest.mark.full
        ),
    ],
)
def test_predictions_that_are_not_known_to_repeat_are_refused(estimator, emulator, change):
    attach(estimator, Listener())
    fail_the_tenth_file(emulator, times=6)
    with pytest.raises(CheckpointError, match="after 20 predictions, and cannot tell"):
        list(estimator.predict(lambda params: numbers(params, change)))


@pytest.mark.parametrize("estimator", ["cpu"], indirect=True)
def test_a_stream_from_python_goes_on_in_a_new_session(estimator):
    stream, runs = iter([0] * 8 + [1] * 4), iter(range(99))

    class LoseAWorker(tf.train.SessionRunHook):
        def before_run(self, run_context):
            if next(runs) == 3:
                raise tf.errors.UnavailableError(None, None, "A worker has gone.")

    def labels(params):
        return {"n": tf.reshape(tf.py_func(lambda: next(stream), [], tf.int64), [1])}

    attach(estimator, Listener())
    assert [one["n"] for one in estimator.predict(labels, hooks=[LoseAWorker()])] == [0] * 8 + [
        1
    ] * 4


@pytest.mark.full
@pytest.mark.parametrize("estimator", ["tpu vm"], indirect=True)
def test_they_give_up_at_the_deadline(estimator, emulator):
    attach(estimator, Listener(retry=quick_retry(deadline=0.5)))
    fail_the_tenth_file(emulator)
    with pytest.raises(CheckpointError, match="sessions in a row have failed"):
        estimator.evaluate(numbers, steps=COUNT)
