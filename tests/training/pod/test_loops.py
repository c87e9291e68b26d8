"""The TPU's loops: counting their steps, timing them, and shortening them."""

import logging
import re

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import Listener, stored_steps
from tfckpt_hooks import attach

pytestmark = pytest.mark.tensorflow

NO_INPUT_HOOK = [tf.train.SessionRunHook()]


def test_steps_at_risk_counts_every_step_of_a_loop(tpu, log):
    listener, at_risk = Listener(), []

    def look():
        listener.wait()
        at_risk.append(listener.status().steps_at_risk)

    model.train(tpu(listener, loop=100, every=200, host_call=None), 400, {100: look, 300: look})
    assert at_risk == [100, 100]
    assert "SIGTERM can save only between loops" not in log.text


def test_a_long_loop_is_warned_of_once_with_a_length_that_fits(tpu, log):
    estimator = tpu(Listener(shutdown_grace=1, max_loop_time=None), loop=12, every=100)
    warned = []
    actions = {24: lambda: warned.append("A loop of 12 steps takes" in log.text)}
    model.train(estimator, 36, actions, model.batches(0.06), NO_INPUT_HOOK)
    assert warned == [True]
    (advised,) = re.findall(r"iterations_per_loop=(\d+)", log.text)
    assert int(advised) in (1, 2, 3, 4, 6)


@pytest.fixture
def pieces(caplog):
    """Gives the length of each loop that the device has run."""
    caplog.set_level(logging.INFO, "tensorflow")
    return lambda: [int(steps) for steps in re.findall(r"Enqueue next \((\d+)\)", caplog.text)]


@pytest.mark.every_stack
def test_max_loop_time_shortens_loops_and_saves_stay_at_their_steps(tpu, bucket_dir, pieces):
    """Stock saves at the first end of a loop that is 25 steps on: every 40."""
    estimator = tpu(Listener(max_loop_time="200ms"), loop=20, every=25)
    ends = model.train(estimator, 90, input_fn=model.batches(0.03), hooks=NO_INPUT_HOOK).ends
    assert len(pieces()) >= 10  # Stock has 5. One may be long, after the input has got ahead.
    assert ends == [20, 40, 60, 80, 90]
    assert stored_steps(bucket_dir) == [0, 40, 80, 90]
    model.assert_as_if_unbroken(bucket_dir, [0, 40, 80, 90])
    assert model.summaries(bucket_dir) == [(n + 1, n) for n in range(90)]


class Doubling(tf.train.SessionRunHook):
    """Doubles `rate` before each loop, and stops training once it is 8."""

    def before_run(self, run_context):
        if run_context.session.run("double:0") == 8:
            run_context.request_stop()


def scheduled(model_dir, rate_of, loop=10):
    """Each step adds a rate to `w`. As in T5, the rate is computed outside of the loop."""

    def model_fn(features, labels, mode, params):
        step = tf.train.get_global_step()
        weight = tf.get_variable("w", [], initializer=tf.zeros_initializer(), trainable=False)
        with tf.init_scope():
            set_by_hook = tf.Variable(1.0, name="rate", trainable=False, use_resource=True)
            tf.identity(set_by_hook.assign(2 * set_by_hook), name="double")
            rate = rate_of(step, weight)
        with tf.control_dependencies([features, weight.assign_add(rate * set_by_hook)]):
            train_op = step.assign_add(1).op
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op)

    return model.estimator_on([], model_dir, model_fn, loop, every=20)


def by_step(step, weight):
    return tf.cast(step, tf.float32) + 1


@pytest.mark.tpu_vm
@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("rate_of", "hooks", "weight", "is_cut"),
    [
        (by_step, NO_INPUT_HOOK, 10 * (1 + 11 + 21 + 31), True),
        (lambda step, weight: tf.constant(1.0), [Doubling()], 10 * (2 + 4 + 8), False),
        (lambda step, weight: weight + 1, NO_INPUT_HOOK, 11**4 - 1, False),
    ],
    ids=["a rate by the step", "a hook that sets the rate", "a rate by other state"],
)
def test_what_happens_once_a_loop_gives_stocks_weights_by_default(
    bucket_dir, pieces, log, rate_of, hooks, weight, is_cut
):
    for name in ("stock", "ours"):
        estimator, before = scheduled(f"{bucket_dir}/{name}", rate_of), len(pieces())
        if name == "ours":
            attach(estimator, Listener())
        model.train(estimator, 40, hooks=hooks)
        assert tf.train.load_variable(estimator.model_dir, "w") == weight
    assert (pieces()[before:].count(1) > 1) == is_cut
    assert ("max_loop_time is off" in log.text) != is_cut


@pytest.mark.tpu_vm
def test_a_hook_that_fetches_the_step_gets_the_whole_loops_first(bucket_dir, pieces):
    class Fetching(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs({"step": [tf.train.get_global_step()]})

        def after_run(self, run_context, run_values):
            seen.extend(run_values.results["step"])

    estimator, seen = scheduled(bucket_dir, by_step), []
    attach(estimator, Listener())
    model.train(estimator, 30, input_fn=model.batches(0.02), hooks=[Fetching()])
    assert pieces().count(1) > 1
    # Later loops may run uncut, where TensorFlow's own read races with their steps.
    assert (seen[0], len(seen)) == (0, 3)


@pytest.mark.tpu_vm
def test_a_job_that_resumes_within_a_loop_keeps_that_loops_rate(bucket_dir):
    class Crash(Exception):
        pass

    class CrashOnceSaved(tf.train.NanTensorHook):  # Of a kind that sees every piece.
        def before_run(self, run_context):
            if run_context.session.run(tf.train.get_global_step()) == 2:
                listener.request_save()
            if listener.wait() and listener.status().committed_step:
                raise Crash

        def after_run(self, run_context, run_values):
            pass

    estimator = scheduled(bucket_dir, by_step)
    listener = attach(estimator, Listener())
    with pytest.raises(Crash):
        model.train(estimator, 40, hooks=[CrashOnceSaved(None)])
    assert model.train(estimator, 40, hooks=NO_INPUT_HOOK).starts_of_sessions == [3]
    assert tf.train.load_variable(bucket_dir, "w") == 10 * (1 + 11 + 21 + 31)


@pytest.mark.tpu_vm
def test_a_loop_that_a_hook_has_fed_is_saved_only_at_its_end(bucket_dir):
    class Feeding(tf.train.SessionRunHook):
        def before_run(self, run_context):
            listener.request_save()
            step = run_context.session.run(tf.train.get_global_step())
            return tf.train.SessionRunArgs(None, {"fed:0": step + 1})

    estimator = scheduled(bucket_dir, lambda *_: tf.placeholder(tf.float32, [], "fed"))
    listener = attach(estimator, Listener())
    model.train(estimator, 30, hooks=[Feeding()])
    assert listener.steps("committed") == [0, 10, 20, 30]
    assert tf.train.load_variable(bucket_dir, "w") == 10 * (1 + 11 + 21)
