"""Weights that tell their variable, position and step, so a mixed or misplaced piece shows."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.job import Job

_PRIME = 8191  # Keeps every value a whole number that float32 holds exactly.


def name_of(number: int) -> str:
    return f"w{number:05d}"


def pattern(job: Job) -> tuple[Any, Any]:
    """A column and a row. A weight is their sum, plus its variable's number, plus the step."""
    rows, columns = job.shape
    if job.mesh:  # bfloat16 holds whole numbers only up to 256.
        return np.float32(np.arange(rows).reshape(-1, 1) % 31), np.float32(np.arange(columns) % 7)
    column = np.arange(rows).reshape(-1, 1) % _PRIME * columns
    return column.astype(np.float32), np.arange(columns, dtype=np.float32)


def build(job: Job, devices: list[str]) -> Any:
    """Returns a step that writes every element of every variable in place."""
    step = tf.train.get_or_create_global_step()
    updates = []
    for first, device in enumerate(devices):
        with tf.device(device):
            start = tf.add(*pattern(job))
            # Kept in a variable, or each step would allocate it and vary with the allocator.
            ones = tf.Variable(
                tf.ones(job.shape), collections=[tf.GraphKeys.LOCAL_VARIABLES], use_resource=True
            ).read_value()
            for number in range(first, job.variables, len(devices)):
                weight = tf.Variable(
                    start + float(number), name=name_of(number), use_resource=job.resource
                )
                if job.resource:
                    updates.append(weight.assign_add(ones, read_value=False))
                else:
                    updates.append(weight.assign_add(ones).op)
    with tf.control_dependencies(updates):
        return tf.assign_add(step, 1)
