"""A model whose every weight equals the step, so that a checkpoint shows any mixing of steps."""

import re
import threading
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tfckpt_hooks import RetryPolicy, StagedCheckpointListener
from tfckpt_hooks.policy.thresholds import Thresholds
from tfckpt_hooks.testing import Fault, FaultPlan

OUTAGE = FaultPlan(Fault("error"))
needs_short_retries = pytest.mark.skipif(
    tf.__version__.startswith("2.2."), reason="its own retries take 90 s"
)
# As for a large model, which hosts restore by themselves.
HOSTS_READ = {"most_to_feed": 0, "client_connections": 0, "least_read": 8}


def quick_retry(**changes):
    return RetryPolicy(**{"initial_delay": 0.02, "max_delay": 0.2, "deadline": 90, **changes})


class Listener(StagedCheckpointListener):
    """With short delays, a record of its events, and any changes to the `thresholds`."""

    def __init__(self, thresholds=(), **settings):
        self.events = []
        self._thresholds = Thresholds(**{"name_interval": 0, **dict(thresholds)})
        super().__init__(**{"retry": quick_retry(), "on_event": self.events.append, **settings})

    def steps(self, kind):
        return [event.step for event in self.events if event.kind == kind]


class Script(tf.train.SessionRunHook):
    """Records the steps trained, and runs `actions[n]` once, just before step n is trained."""

    def __init__(self, actions=None):
        self.actions = dict(actions or {})
        self.trained = []

    def before_run(self, run_context):
        self.session = run_context.session
        self._next = self.session.run(tf.train.get_global_step()) + 1
        self.actions.pop(self._next, lambda: None)()

    def after_run(self, run_context, run_values):
        self.trained.append(self._next)


def counter_model(size=1000, devices=("", ""), extra=None):
    """`extra()` may make more variables, and returns more arguments for the EstimatorSpec."""

    def model_fn(features, labels, mode, params):
        step = tf.train.get_global_step()
        updates = []
        for number, device in enumerate(devices):
            with tf.device(device):
                weight = tf.get_variable(
                    f"w{number}",
                    [size],
                    initializer=tf.zeros_initializer(),
                    use_resource=number % 2 == 1,
                )
                updates.append(tf.assign_add(weight, tf.fill([size], 1.0)))
        with tf.control_dependencies(updates):
            train_op = tf.assign_add(step, 1)
        more = (extra() if extra else None) or {}
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op, **more)

    return model_fn


def input_fn(params=None):
    return tf.constant(0.0), tf.constant(0.0)


def estimator(model_dir, model_fn=None, every=2, keep=None, warm_start_from=None, **config):
    config = tf.estimator.RunConfig(
        model_dir=model_dir,
        save_checkpoints_steps=every,
        keep_checkpoint_max=keep,
        save_summary_steps=1,
        **config,
    )
    model_fn = model_fn or counter_model()
    return tf.estimator.Estimator(model_fn, config=config, warm_start_from=warm_start_from)


def train(model, listener, max_steps, actions=None, hooks=()):
    """With the bare listener. Returns the steps trained."""
    script = Script(actions)
    model.train(input_fn, [script, *hooks], max_steps=max_steps, saving_listeners=[listener])
    return script.trained


def stored_steps(model_dir):
    names = tf.io.gfile.listdir(str(model_dir))
    return sorted(
        int(m[1]) for m in (re.fullmatch(r"model.ckpt-(\d+).index", n) for n in names) if m
    )


def assert_exact(model_dir, steps):
    """Stock TensorFlow finds just these steps, the last as latest, and each of one step."""
    assert stored_steps(model_dir) == list(steps)
    assert tf.train.latest_checkpoint(str(model_dir)).endswith(f"/model.ckpt-{steps[-1]}")
    for step in steps:
        reader = tf.train.NewCheckpointReader(f"{model_dir}/model.ckpt-{step}")
        names = [n for n in reader.get_variable_to_shape_map() if re.fullmatch(r"w\d+", n)]
        assert names
        for name in ["global_step", *names]:
            assert np.all(reader.get_tensor(name) == step), (name, step)


def scalars(model_dir):
    """Every event file's scalars, as {tag: [(step, value)]}."""
    found = {}
    for path in sorted(tf.io.gfile.glob(f"{model_dir}/events.out.tfevents.*")):
        for event in tf.train.summary_iterator(path):
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def eventually(condition, limit=90):
    give_up = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)


def heal_when(emulator, condition):
    def heal():
        eventually(condition)
        emulator.set_faults(None)

    threading.Thread(target=heal, daemon=True).start()
