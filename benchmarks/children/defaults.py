"""Training on the TPU branch with default settings: on a slow disk, and at full speed."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from benchmarks.children import model, training
from benchmarks.harness import MODEL_DIR, Row
from benchmarks.job import Job
from tests.training.pod import data
from tests.training.pod.model import Loops, batches, estimator_on, from_one_file
from tfckpt_hooks import StagedCheckpointListener, attach


class _Measured(BaseException):
    """Leaves `train()`."""


def _slow_down_syncs(speed: float) -> None:
    """As on one real disk, a sync also waits for those that came before it."""
    stock, disk, synced = os.fsync, threading.Lock(), {}

    def fsync(descriptor: int) -> None:
        with disk:
            file, started = os.fstat(descriptor), time.monotonic()
            version = (file.st_size, file.st_mtime_ns)
            size = file.st_size if synced.get(file.st_ino) != version else 0
            synced[file.st_ino] = version
            stock(descriptor)
            time.sleep(max(0, started + size / speed - time.monotonic()))

    os.fsync = fsync


def _estimator(emulator: Any, work: Path, job: Job, loop: int, every: int) -> Any:
    """A TPU's steps take no time from its host, so these change only the global step."""
    tf.disable_v2_behavior()
    data.upload(emulator)
    addresses = training.start_cluster(emulator, work, job).addresses if job.workers else []

    def model_fn(features: Any, labels: None, mode: str, params: Any) -> Any:
        with mtf.utils.outside_all_rewrites():
            start = tf.add(*model.pattern(job))
            for number in range(job.variables):
                tf.Variable(start + float(number), name=model.name_of(number), use_resource=True)
        with tf.control_dependencies([features]):
            step = tf.train.get_global_step().assign_add(1).op
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    return estimator_on(addresses, MODEL_DIR, model_fn, loop, every)


def commits(emulator: Any, work: Path, job: Job, sync_speed: float | None) -> Row:
    """Each save but the first is timed, and follows at once on the commit before it."""
    estimator, seconds, began = _estimator(emulator, work, job, 1, 1), [], {}
    listener = StagedCheckpointListener() if job.contender == "ours" else None
    if listener:
        attach(estimator, listener)
    if sync_speed:
        _slow_down_syncs(sync_speed)

    class Stopwatch(tf.train.SessionRunHook):
        def before_run(self, run_context: Any) -> None:
            if listener:
                listener.wait()
            if began:
                seconds.append(time.monotonic() - began["at"])
            if len(seconds) == job.saves:
                raise _Measured
            emulator.set_faults(job.faults)
            began["at"] = time.monotonic()

    tf.train.MonitoredSession.__exit__ = lambda *_: False
    try:
        estimator.train(batches(source=from_one_file), [Stopwatch()], max_steps=10**6)
    except _Measured:
        assert tf.train.load_variable(f"{MODEL_DIR}/model.ckpt-{job.saves}", "global_step")
    return {"seconds": seconds}


def throughput(emulator: Any, work: Path, job: Job, step_seconds: float, loops: int) -> Row:
    """The first of stock's loops of 100 steps is left out, since it holds the start."""
    estimator, ends = _estimator(emulator, work, job, 100, 10**6), []
    if job.contender == "ours":
        attach(estimator)

    class Stopwatch(Loops):
        def after_run(self, run_context: Any, run_values: Any) -> None:
            ends.append(time.monotonic())

    input_fn = batches(step_seconds, source=from_one_file)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # It would hide every pause.
    estimator.train(
        lambda params: input_fn(params).with_options(options), [Stopwatch()], 100 * (1 + loops)
    )
    return {"steps_per_second": 100 * loops / (ends[-1] - ends[0])}
