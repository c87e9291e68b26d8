"""The same measurement as `training`, inside TPUEstimator's TPU branch on the pretend TPU."""

from __future__ import annotations

import itertools
import os
import time
from pathlib import Path
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from benchmarks.children import model, probes, training
from benchmarks.harness import MODEL_DIR, Row
from benchmarks.job import Job
from tests.training.pod.model import batches, estimator_on
from tfckpt_hooks.policy.units import MIB


class _Measured(BaseException):
    """Leaves `train()` with the row, past every handler that would save once more."""


def run(emulator: Any, work: Path, job: Job) -> Row:
    tf.disable_v2_behavior()
    (work / "spool").mkdir()
    os.environ["TMPDIR"] = str(work / "spool")
    cluster = training.start_cluster(emulator, work, job, log=work / "workers.log")
    os.environ["TMPDIR"] = str(work)
    host = probes.HostUse(cluster.pid(0), work / "spool")
    contender, built, copy_to_masters = None, 0.0, []

    def model_fn(features: Any, labels: None, mode: str, params: dict[str, Any]) -> Any:
        nonlocal contender, built, copy_to_masters
        lowering = None
        if job.mesh:
            lowering, step = _build_mesh(job, params["context"])
        else:
            step = build_plain(job, cluster.devices)
        with mtf.utils.outside_all_rewrites():
            for number in range(job.idle_ops):
                tf.no_op(f"idle{number}")
            hooks = [mtf.MtfRestoreHook(lowering)] if lowering else []
            if job.contender != "none":
                contender = training.CONTENDERS[job.contender](job, work)
                tf.add_to_collection(tf.GraphKeys.SAVERS, contender.saver)
                hooks.append(contender.hook)
            if lowering and not contender:
                copy_to_masters = lowering.copy_slices_to_masters()
            if lowering and contender:
                contender.hook._listeners.append(mtf.MtfCheckpointSaverListener(lowering))
                contender.mesh_copies = probes.time_calls(
                    mtf.MtfCheckpointSaverListener, "before_save"
                )
        built = time.monotonic()
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=tf.group(features, step), training_hooks=hooks
        )

    stock_run = tf.train.MonitoredSession.run

    def measure(session: Any, fetches: Any) -> None:
        """Takes over from Estimator's loop at its first step."""
        stock_run(session, fetches)
        session._tf_sess().run(copy_to_masters)  # Until then they share their initialisers' memory.
        row: Row = {"startup": time.monotonic() - built}
        turns = itertools.cycle(range(job.steps_before // job.saves))

        def step() -> None:
            stock_run(session, fetches)
            # The baseline's: mesh makes it at every save, whoever saves.
            if copy_to_masters and next(turns) == 0:
                session._tf_sess().run(copy_to_masters)

        row |= training.train(emulator, job, contender, step, host.start)
        row["graph_passes"] = cluster.graph_passes()
        row["host_mib"], row["temporary_mib"] = host.peak / MIB, host.peak_temporary / MIB
        raise _Measured(row)

    tf.train.MonitoredSession.run = measure
    tf.train.MonitoredSession.__exit__ = lambda *_: False
    if job.faults_at_start:
        emulator.set_faults(job.faults)
    estimator = estimator_on(cluster.addresses, MODEL_DIR, model_fn, loop=1, every=None)
    try:
        estimator.train(batches(), max_steps=10**9)
    except _Measured as result:
        return result.args[0]
    return {"error": "training ended"}


def build_plain(job: Job, devices: list[str]) -> Any:
    updates = []
    for first, device in enumerate(devices):
        with tf.device(device):
            with mtf.utils.outside_all_rewrites():
                start = tf.add(*model.pattern(job))
                weights = [
                    tf.Variable(start + float(n), name=model.name_of(n), use_resource=True)
                    for n in range(first, job.variables, len(devices))
                ]
            ones = tf.fill(job.shape, 1.0)
            updates += [weight.assign_add(ones, read_value=False) for weight in weights]
    with tf.control_dependencies(updates):
        return tf.assign_add(tf.train.get_global_step(), 1)


def _build_mesh(job: Job, context: Any) -> tuple[Any, Any]:
    hosts = [context.tpu_host_placement_function(host_id=n) for n in range(context.num_hosts)]
    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh", mtf.utils.BalancedVariablePlacer(hosts))
    shape = mtf.Shape(list(map(mtf.Dimension, ("rows", "columns"), job.shape)))
    dtype, ones = mtf.VariableDType(tf.bfloat16, tf.float32, tf.float32), mtf.ones(mesh, shape)
    updates = []
    for number in range(job.variables):

        def start(*_: object, number: int = number, **__: object) -> Any:
            return tf.cast(tf.add(*model.pattern(job)) + float(number), tf.bfloat16)

        weight = mtf.get_variable(mesh, model.name_of(number), shape, dtype, initializer=start)
        updates.append(mtf.assign_add(weight, ones))
    cores = mtf.simd_mesh_impl.SimdMeshImpl(
        [("batch", context.num_replicas)], [], None, context.device_assignment
    )
    lowering = mtf.Lowering(graph, {mesh: cores}, autostack=False)
    step = tf.assign_add(tf.train.get_global_step(), 1)
    return lowering, tf.group(step, *map(lowering.lowered_operation, updates))
