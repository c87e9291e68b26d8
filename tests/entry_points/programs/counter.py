"""Trains an Estimator that only counts, saving every second step."""

import argparse
from pathlib import Path

import tensorflow.compat.v1 as tf


class Announce(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("trained a step", flush=True)


def model_fn(features, mode):
    count = tf.get_variable("count", initializer=0.0)
    train_op = tf.group(count.assign_add(1.0), tf.train.get_global_step().assign_add(1))
    return tf.estimator.EstimatorSpec(mode, loss=tf.identity(count), train_op=train_op)


def train(model_dir, way, steps, keep, staging_dir, pathlib):
    config = tf.estimator.RunConfig(save_checkpoints_steps=2, keep_checkpoint_max=keep)
    estimator = tf.estimator.Estimator(model_fn, Path(model_dir) if pathlib else model_dir, config)
    listeners = []
    if way != "stock":
        from tfckpt_hooks import StagedCheckpointListener, attach

        listener = StagedCheckpointListener(staging_dir=staging_dir, retire_grace=0)
        if way == "attach":
            attach(estimator, listener)
        else:
            listeners.append(listener)
    estimator.train(lambda: tf.zeros([]), [Announce()], max_steps=steps, saving_listeners=listeners)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir")
    parser.add_argument("way", choices=["stock", "attach", "listener"])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--keep", type=int, default=5)
    parser.add_argument("--staging_dir")
    parser.add_argument("--pathlib", action="store_true")
    train(**vars(parser.parse_args()))
