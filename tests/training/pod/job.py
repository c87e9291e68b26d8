"""A job on the TPU branch for tests to signal: job.py MODEL_DIR MAX_STEPS SETTINGS_AS_JSON."""

import json
import signal
import sys

import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import Listener
from tfckpt_hooks import attach


class Report(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("trained", run_context.session.run(tf.train.get_global_step()), flush=True)


def main(
    model_dir, max_steps, addresses, loop=2, every=10**6, size=1000, step_seconds=0.05, **settings
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The tests may run in the background.
    tf.logging.set_verbosity(tf.logging.INFO)
    estimator = model.tpu_estimator(addresses, model_dir, loop, every, size=size)
    attach(estimator, Listener(**settings))
    hooks = [Report()]
    if not step_seconds:  # The state of a pipeline that sleeps cannot be saved.
        hooks.append(tf.data.experimental.CheckpointInputPipelineHook(estimator))
    estimator.train(
        model.batches(step_seconds, source=model.from_one_file), hooks, max_steps=max_steps
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), **json.loads(sys.argv[3]))
