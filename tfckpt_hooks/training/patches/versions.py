"""Which TensorFlow releases can be served."""

from __future__ import annotations

import re

from tfckpt_hooks.errors import CheckpointError

_OLDEST, _NEWEST = (2, 2), (2, 15)
_REMEDY = 'Install an Estimator release: pip install "tensorflow>=2.2,<2.16" (Python 3.8 to 3.11).'


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def tensorflow_problem(version: str) -> str | None:
    if release(version)[:2] > _NEWEST:
        return f"Estimator is gone from TensorFlow {version}; 2.15 was the last with it. {_REMEDY}"
    if release(version)[:2] < _OLDEST:
        return f"TensorFlow {version} is too old. {_REMEDY}"
    return None


def listener_base() -> type:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise CheckpointError(f"TensorFlow cannot be imported ({error}). {_REMEDY}") from error
    problem = tensorflow_problem(tf.__version__)
    if problem:
        raise CheckpointError(problem)
    base: type = tf.compat.v1.train.CheckpointSaverListener
    return base
