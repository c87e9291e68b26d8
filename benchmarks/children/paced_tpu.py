"""Makes the pretend TPU's step take time without the CPU, notes each step, and can hang it.

Import it after `pretend_tpu`. Each line of the file `$SOAK_STEPS` has a time, a process and a step.
A process hangs in its next step once a file beside that one is named "hang-PID".
"""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import tpu_feed

_STEP_SECONDS = 0.05
_STEPS = Path(os.environ["SOAK_STEPS"])
_dequeue = tpu_feed.InfeedQueue.generate_dequeue_op


def _take_time(step: int) -> None:
    if _STEPS.with_name(f"hang-{os.getpid()}").exists():
        threading.Event().wait()
    with _STEPS.open("a") as file:
        print(time.monotonic(), os.getpid(), step, file=file)
    time.sleep(_STEP_SECONDS)


def _dequeue_slowly(queue: Any, tpu_device: int = 0) -> list[Any]:
    batch = _dequeue(queue, tpu_device)
    with tf.control_dependencies(batch):
        wait = tf.py_func(_take_time, [tf.train.get_global_step().read_value()], [])
    with tf.control_dependencies([wait]):
        return [tf.identity(tensor) for tensor in batch]


tpu_feed.InfeedQueue.generate_dequeue_op = _dequeue_slowly
