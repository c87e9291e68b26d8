"""The TPU's loops: counting their steps, timing them, and shortening them."""

import re

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import Listener, stored_steps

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
    estimator = tpu(Listener(shutdown_grace=1), loop=12, every=100)
    warned = []
    actions = {24: lambda: warned.append("A loop of 12 steps takes" in log.text)}
    model.train(estimator, 36, actions, model.batches(0.06), NO_INPUT_HOOK)
    assert warned == [True]
    (advised,) = re.findall(r"iterations_per_loop=(\d+)", log.text)
    assert int(advised) in (1, 2, 3, 4, 6)


@pytest.mark.every_stack
def test_max_loop_time_shortens_loops_and_saves_stay_at_their_steps(tpu, bucket_dir):
    """Stock saves at the first end of a loop that is 25 steps on: every 40."""
    estimator = tpu(Listener(max_loop_time="200ms"), loop=20, every=25)
    ends = model.train(estimator, 90, input_fn=model.batches(0.03), hooks=NO_INPUT_HOOK).ends
    assert len(ends) >= 10  # Stock has 5. One may be long, after the input has got ahead.
    assert {20, 40, 60, 80, 90} < set(ends)
    assert stored_steps(bucket_dir) == [0, 40, 80, 90]
    model.assert_as_if_unbroken(bucket_dir, [0, 40, 80, 90])
    assert model.summaries(bucket_dir) == [(n + 1, n) for n in range(90)]
