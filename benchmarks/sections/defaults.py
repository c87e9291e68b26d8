"""What a TPU VM's slow disk costs a commit, and what the default settings cost training."""

from __future__ import annotations

import dataclasses
import statistics

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks import RateLimit
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.testing import FaultPlan

_SLOW_SYNC = 20e6
_PLACES = {"--tpu=local": 0, "a remote worker": 1}
_THREADS = {"TF_NUM_INTEROP_THREADS": "8"}  # For the feeds of a pretend TPU in the client.


def run(bench: Bench) -> Row:
    return bench.run_parts(PARTS)


def _slow_disk(bench: Bench) -> Row:
    size = bench.pick(512, 16) * MIB
    table = Table(
        f"{size // MIB} MiB on the TPU branch, {SPEED / 1e6:g} MB/s a connection. Each save "
        "follows at once on the last commit. The limit is what the client's connections need.",
        place="",
        contender="",
        sync="the stage's sync",
        committed="step to committed, s",
        committed_range="its range",
        limit="limit, s",
    )
    limit, checks = size / SPEED / RateLimit().max_concurrency, []
    for place, workers in _PLACES.items():
        job = Job(size, workers=workers, faults=FaultPlan(bytes_per_second=SPEED))
        for contender, speed in [("ours", None), ("ours", _SLOW_SYNC), ("stock", None)]:
            saves = bench.pick(5, 1) if contender == "ours" else 1
            job = dataclasses.replace(job, contender=contender, saves=saves)
            with bench.with_bucket_in_memory(8 * size):
                row = bench.child("defaults.commits", env=_THREADS, job=job, sync_speed=speed)
                bench.free()
            if row.get("seconds"):
                row["committed"] = statistics.median(row["seconds"])
                row["committed_range"] = f"{min(row['seconds']):.1f} to {max(row['seconds']):.1f}"
            sync = f"{speed / 1e6:g} MB/s" if speed else "fast"
            table.add({"place": place, "contender": contender, "sync": sync, "limit": limit, **row})
        fast, slow, _ = (row.get("committed") for row in table.rows[-3:])
        checks.append((f"{place}: slow sync / fast", ratio(slow, fast), "<=", 1.5))
    targets = Targets()
    for check in checks:
        targets.check(*check)
    return {"rows": table.rows, "targets": targets.rows}


def _throughput(bench: Bench) -> Row:
    size, step_seconds = bench.pick(512, 16) * MIB, bench.pick(0.15, 0.01)
    table = Table(
        f"{size // MIB} MiB with --tpu=local, loops of 100 steps of {step_seconds:g} s, and no "
        "regular save. Ours cuts the loops, and takes spare snapshots.",
        contender="",
        steps_per_second="steps a second",
    )
    for contender in ("stock", "ours"):
        job, loops = Job(size, contender=contender), bench.pick(4, 1)
        row = bench.child(
            "defaults.throughput", env=_THREADS, job=job, step_seconds=step_seconds, loops=loops
        )
        table.add({"contender": contender, **row})
        bench.free()
    stock, ours = (row.get("steps_per_second") for row in table.rows)
    targets = Targets()
    targets.check("the time of a step, ours / stock", ratio(stock, ours), "<=", 1.015)
    return {"rows": table.rows, "targets": targets.rows}


PARTS = {"slow-disk": _slow_disk, "throughput": _throughput}
