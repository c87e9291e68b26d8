"""Launches a job on workers that are already up, and times it to the end of its first step."""

from __future__ import annotations

import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.children import model, tpu, training
from benchmarks.harness import MODEL_DIR, Row
from benchmarks.job import Job
from tests.training.pod.model import batches, estimator_on
from tfckpt_hooks import StagedCheckpointListener, attach


def run(emulator: Any, work: Path, job: Job) -> Row:
    """The contender "none" restores and saves nothing, until it has been timed."""
    cluster = training.start_cluster(emulator, work, job, log=work / "workers.log")
    emulator.set_faults(job.faults)
    ours, theirs = multiprocessing.Pipe()
    arguments = job, cluster.addresses, cluster.devices, theirs, time.monotonic()
    with theirs:  # A new interpreter, so the time holds its start and every import.
        multiprocessing.get_context("spawn").Process(target=_train, args=arguments).start()
    row: Row = ours.recv()
    emulator.set_faults(None)
    return {**row, "exact": ours.recv()}


def _train(
    job: Job, addresses: list[str], devices: list[str], parent: Connection, launched: float
) -> None:
    tf.disable_v2_behavior()
    row, is_limit = {}, job.contender == "none"

    def model_fn(features: Any, labels: None, mode: str, params: dict[str, Any]) -> Any:
        step = tf.group(features, tpu.build_plain(job, devices))
        row["built"] = time.monotonic() - launched
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    stock_run = tf.train.MonitoredSession.run

    def run_first_step(monitored: Any, fetches: Any) -> None:
        stock_run(monitored, fetches)
        parent.send({**row, "seconds": time.monotonic() - launched})
        session, weights = monitored._tf_sess(), tf.trainable_variables()
        start = np.add(*model.pattern(job)) + (1 if is_limit else 2)
        values = zip(weights, session.run(weights))
        exact = all((value == start + int(weight.op.name[1:])).all() for weight, value in values)
        if is_limit:
            (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
            saver.save(session, f"{MODEL_DIR}/model.ckpt", 1, write_meta_graph=False)
        parent.send(exact and len(weights) == job.variables)
        os._exit(0)

    tf.train.MonitoredSession.run = run_first_step
    estimator = estimator_on(addresses, MODEL_DIR, model_fn, 1, None if is_limit else 10**6)
    if job.contender == "ours":
        attach(estimator, StagedCheckpointListener())
    estimator.train(batches(), max_steps=10**9)
