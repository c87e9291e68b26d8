"""Loads TensorFlow, if it is a release whose private parts these patches know."""

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.versions import REMEDY, tensorflow_problem


def listener_base() -> type:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise CheckpointError(f"TensorFlow cannot be imported ({error}). {REMEDY}") from error
    problem = tensorflow_problem(tf.__version__)
    if problem:
        raise CheckpointError(problem)
    base: type = tf.compat.v1.train.CheckpointSaverListener
    return base
