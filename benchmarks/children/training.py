"""Trains, and times the steps around a steady-state save."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from benchmarks.children import contenders, model, probes
from benchmarks.children.transfer import Transfer
from benchmarks.harness import BUCKET, FOLDER, MODEL_DIR, Row
from benchmarks.job import Job
from tests.training.cluster import Cluster
from tfckpt_hooks.testing import FaultPlan

CONTENDERS = {
    "stock": contenders.Stock,
    "tuned": contenders.Stock,  # It differs only in its environment.
    "unsharded": contenders.Unsharded,
    "async": contenders.Async,
    "transfer": Transfer,
    "ours": contenders.Ours,
}
# Lets clean-up finish, and the state file's one change a second come round again.
_SETTLE_SECONDS = 1.0
_WORKER_PROCESSES = 4
_INDEX = re.compile(rf"{FOLDER}/model\.ckpt-\d+\.index")
_UNMERGED = re.compile(rf"{FOLDER}/.+/.+\.data-")


def run(emulator: Any, work: Path, job: Job) -> Row:
    tf.disable_v2_behavior()
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # As T5 has it.
    master, devices = _start_workers(emulator, work, job, config) if job.workers else ("", [""])
    train_op = model.build(job, devices)
    contender = None if job.contender == "none" else CONTENDERS[job.contender](job, work)
    saver = contender.saver if contender else tf.train.Saver(sharded=True)
    if contender is None:
        # Every Estimator has one, whoever saves. It exports the graph, which takes memory.
        tf.summary.FileWriterCache.get(str(work / "summaries"))
    if job.faults_at_start:
        emulator.set_faults(job.faults)
    started = time.monotonic()
    creator = tf.train.ChiefSessionCreator(
        tf.train.Scaffold(saver=saver),
        master,
        config,
        checkpoint_dir=contender.save_dir if contender else None,
    )
    session = tf.train.MonitoredSession(creator, [contender.hook] if contender else [])
    row: Row = {"session_seconds": time.monotonic() - started}
    return {**row, **train(emulator, job, contender, lambda: session.run(train_op))}


def train(
    emulator: Any,
    job: Job,
    contender: contenders.Stock | None,
    run_step: Callable[[], object],
    when_warm: Callable[[], None] = lambda: None,
) -> Row:
    row: Row = {}

    def step() -> float:
        started = time.monotonic()
        time.sleep(job.idle)
        run_step()
        return time.monotonic() - started

    while contender and contender.is_busy():
        time.sleep(0.05)
    for name in emulator.names(f"{MODEL_DIR}/model.ckpt-0.data"):
        emulator.delete(f"gs://{BUCKET}/{name}")  # The warm-up's; the bucket may be in memory.
    step()
    step()
    probes.reset_peak_memory()  # Initialisers make a peak of their own.
    when_warm()
    if contender is None:
        for _ in range(job.steps_before):
            step()
    else:
        row["saves"] = [_save(emulator, job, contender, step, seed) for seed in range(job.saves)]
        row.update(contender.details())
        for save in row["saves"]:
            if save["committed"] is None:
                row["error"] = save.get("error", f"step {save['step']} was never committed")
    return {**row, "peak_bytes": probes.peak_memory()}


def start_cluster(emulator: Any, work: Path, job: Job, **options: Any) -> Cluster:
    (work / "stage").mkdir()
    processes = min(job.workers, _WORKER_PROCESSES)
    _clusters.append(Cluster(emulator, work / "stage", job.workers, processes, **options))
    return _clusters[-1].__enter__()


def _start_workers(emulator: Any, work: Path, job: Job, config: Any) -> tuple[str, list[str]]:
    cluster = start_cluster(emulator, work, job)
    config.cluster_def.CopyFrom(cluster.resolver().cluster_spec().as_cluster_def())
    return cluster.resolver().master(), cluster.devices


_clusters: list[Cluster] = []  # Workers live for as long as their pipes are held.


def _save(
    emulator: Any, job: Job, contender: contenders.Stock, step: Callable[[], float], seed: int
) -> Row:
    os.sync()  # Or an earlier save's dirty pages would be written during this one.
    before: list[float] = []
    while len(before) < job.steps_before or sum(before) < _SETTLE_SECONDS:
        before.append(step())
    emulator.requests(True)
    emulator.set_faults(job.faults and _seeded(job.faults, seed))
    resident = probes.resident_memory()
    contender.spans.clear()
    contender.trigger.due = True
    row: Row = {"steps_before": before, "steps_after": []}
    started = time.time()
    try:
        while len(row["steps_after"]) < 2 or contender.is_busy():
            row["steps_after"].append(step())
    except contenders.SaveFailed as error:
        row["error"] = str(error)
        row["steps_after"].append(time.time() - started)
    spans = {"training": (started - sum(before), time.time()), **contender.spans}
    time.sleep(_SETTLE_SECONDS)

    requests = emulator.requests()
    zero = spans["paused"][0]
    changes = [r for r in requests if r.operation in ("write", "copy", "compose")]
    commits = [r.time for r in changes if r.name == f"{FOLDER}/checkpoint" and r.status == 200]
    # Event files go up at times of their own.
    uploads = [r.time for r in changes if "tfevents" not in r.name]
    # TensorFlow renames a data file as soon as it is up, and until the merge it is in a subfolder.
    renames = [r.time for r in changes if r.operation == "copy" and _UNMERGED.match(r.name)]
    if uploads:
        spans["uploading"] = uploads[0], (commits or uploads)[-1]
    return {
        **row,
        "step": contender.step,
        "resident_before": resident,
        "mesh_copy": contender.mesh_copies[-1],
        "committed": commits[-1] - zero if commits else None,
        "last_byte": renames[-1] - zero if renames else None,
        "requests": len(requests),
        "refused": sum(r.status in (429, 503) for r in requests),
        "checkpoints": max(1, len({r.name for r in changes if _INDEX.fullmatch(r.name)})),
        "sent_bytes": sum(r.bytes_in for r in requests),
        "spans": {kind: [start - zero, end - zero] for kind, (start, end) in spans.items()},
    }


def _seeded(plan: FaultPlan, seed: int) -> FaultPlan:
    return FaultPlan(
        *plan.faults, latency=plan.latency, bytes_per_second=plan.bytes_per_second, seed=seed
    )
