"""A training process for tests to signal: job.py MODEL_DIR MAX_STEPS SETTINGS_AS_JSON."""

import json
import multiprocessing
import signal
import sys
import time
from types import SimpleNamespace

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu.preempted_hook import CloudTPUPreemptedHook

from tests.training.support import Listener, counter_model, estimator, input_fn
from tfckpt_hooks import attach


class Pace(tf.train.SessionRunHook):
    def __init__(self, hang_at, fork):
        self._hang_at, self._fork = hang_at, fork

    def begin(self):
        self._forever = tf.FIFOQueue(1, tf.int32).dequeue()

    def after_create_session(self, session, coord):
        if self._fork:
            doomed, orphan = (
                multiprocessing.get_context("fork").Process(
                    target=time.sleep, args=[45], daemon=True
                )
                for _ in range(2)
            )
            doomed.start()
            orphan.start()
            time.sleep(0.2)
            doomed.terminate()
            doomed.join()

    def after_run(self, run_context, run_values):
        step = run_context.session.run(tf.train.get_global_step())
        print("trained", step, flush=True)
        if step == self._hang_at:
            run_context.session.run(self._forever)
        time.sleep(0.03)


def earlier_handler(number, frame):
    if multiprocessing.parent_process():
        sys.exit()
    print("earlier handler ran", flush=True)


def preemption_hook(seconds):
    """TPUEstimator's own, with a Cloud TPU API that says "preempted" after that time."""
    api = SimpleNamespace(recoverable=lambda: time.sleep(seconds), state=lambda: "PREEMPTED")
    return CloudTPUPreemptedHook(SimpleNamespace(_cloud_tpu_client=api, _tpu="tpu"))


def main(
    model_dir, max_steps, every=5, size=1000, hang_at=None, fork=False, preempt=None, **settings
):
    signal.signal(signal.SIGTERM, earlier_handler)
    model = estimator(model_dir, counter_model(size), every=every)
    attach(model, Listener(**settings))
    hooks = [Pace(hang_at, fork), *([preemption_hook(preempt)] if preempt else [])]
    model.train(input_fn, hooks, max_steps=max_steps)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), **json.loads(sys.argv[3]))
