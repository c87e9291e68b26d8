"""A job's restart, from its launch to its first step, beside one that keeps no checkpoints."""

from __future__ import annotations

import dataclasses
import shutil

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.testing import FaultPlan


def run(bench: Bench) -> Row:
    variables, faults = bench.pick(1400, 8), FaultPlan(bytes_per_second=SPEED)
    job = Job(variables * MIB // 2, variables, workers=bench.pick(4, 1), faults=faults)
    table = Table(
        f"{variables} variables and {job.size // MIB} MiB on {job.workers} workers, on the TPU "
        f"branch, {SPEED / 1e6:g} MB/s a connection. The workers are up before the launch. The "
        "limit is the same job with nothing to restore or save.",
        contender="",
        built="launch to built model, s",
        seconds="to the end of the first step, s",
        over_limit="over the limit",
        exact="exact",
    )
    ours = []
    for _ in range(bench.options.repeats or 1):
        limit = None
        # The limit's job leaves the checkpoint. Stock comes last, since it saves that step again.
        for name in ["none", *(bench.options.only or ["ours", "stock"])]:
            row = bench.child("restarting.run", job=dataclasses.replace(job, contender=name))
            shutil.rmtree(bench.work)
            limit = row.get("seconds") if name == "none" else limit
            row["over_limit"] = ratio(row.get("seconds"), limit)
            table.add({"contender": "limit" if name == "none" else name, **row})
            ours += [row["over_limit"]] if name == "ours" else []
        bench.free()
    targets = Targets()
    worst = max(ours) if ours and None not in ours else None
    targets.check("launch to first step, ours / limit", worst, "<=", 1.4)
    return {"rows": table.rows, "targets": targets.rows}
