"""A session's start from a checkpoint that stock TensorFlow wrote."""

from __future__ import annotations

import functools
import time
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from mesh_tensorflow.utils import outside_all_rewrites

from benchmarks.children import probes, training
from benchmarks.harness import MODEL_DIR, Row
from benchmarks.job import Job
from tests.training.pod.model import batches, estimator_on
from tfckpt_hooks import StagedCheckpointListener, attach
from tfckpt_hooks.policy.units import MIB

_SMALL = 1024  # Elements, as in T5's layer norms and Adafactor's slots.


class _Measured(BaseException):
    """Leaves `train()` with the row."""


def run(emulator: Any, work: Path, job: Job, small: int) -> Row:
    """The contender "none" writes the checkpoint. Each variable has `small` little companions."""
    tf.disable_v2_behavior()
    cluster = job.workers and training.start_cluster(emulator, work, job, log=work / "workers.log")
    devices, row = cluster.devices if cluster else [""], {}
    processes = ["self", *map(cluster.pid, range(min(job.workers, 4)))] if cluster else ["self"]
    checks = []

    def model_fn(features: Any, labels: Any, mode: str, params: Any) -> Any:
        for number in range(job.variables * (1 + small)):
            shape = (_SMALL,) if number % (1 + small) else job.shape
            device = devices[number // (1 + small) % len(devices)]
            with outside_all_rewrites(), tf.device(device):
                start = functools.partial(
                    tf.fill, shape, float(number if job.contender == "none" else -1)
                )
                weight = tf.Variable(start, name=f"w{number:05d}", use_resource=job.resource)
                checks.append(tf.stack([tf.reduce_min(weight), tf.reduce_max(weight)]) - number)
        step = tf.group(features, tf.train.get_global_step().assign_add(1))
        spec = tf.estimator.tpu.TPUEstimatorSpec if cluster else tf.estimator.EstimatorSpec
        # Not in a hook: stock exports the graph for TensorBoard before the user's hooks begin.
        row["started"] = time.monotonic()
        return spec(mode, loss=tf.constant(0.0), train_op=step)

    stock_create = tf.train.ChiefSessionCreator.create_session

    def create_session(creator: Any) -> Any:
        session = stock_create(creator)
        row["seconds"] = time.monotonic() - row.pop("started")
        client, *hosts = (
            probes.peak_memory(p) - before for p, before in row.pop("resident").items()
        )
        extra = client + max(hosts, default=0) - job.size / max(1, len(hosts))
        row["beyond_variables_mib"] = extra / MIB
        row["graph_passes"] = cluster.graph_passes() if cluster else None
        read = sum(r.bytes_out for r in emulator.requests() if r.operation == "read")
        row["read_over_stored"] = read / (job.size + job.variables * small * _SMALL * 4)
        row["exact"] = not any(check.any() for check in session.run(checks))
        if job.contender == "none":
            creator._scaffold.saver.save(
                session, f"{MODEL_DIR}/model.ckpt", 0, write_meta_graph=False
            )
        raise _Measured

    class Start(tf.train.SessionRunHook):
        def begin(self) -> None:
            probes.reset_peak_memory()
            row["resident"] = {process: probes.resident_memory(process) for process in processes}
            emulator.requests(True)
            emulator.set_faults(job.faults)

    tf.train.ChiefSessionCreator.create_session = create_session
    if cluster:
        estimator = estimator_on(cluster.addresses, MODEL_DIR, model_fn, loop=1, every=10**6)
    else:
        estimator = tf.estimator.Estimator(model_fn, MODEL_DIR)
    if job.contender == "ours":
        attach(estimator, StagedCheckpointListener())
    try:
        estimator.train(batches() if cluster else lambda: tf.constant(0.0), [Start()], max_steps=10)
    except _Measured:
        return row
    return {"error": "training ended"}
