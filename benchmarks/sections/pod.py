"""Variables on real remote workers, set up as a TPU pod's are, on TPUEstimator's TPU branch."""

from __future__ import annotations

import dataclasses

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.measure import baseline, measure
from benchmarks.report import Table, Targets, ratio
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import Fault, FaultPlan

# Slow enough that the TLS of eight workers' 64 connections does not fill two cores.
_SPEED = 1.5e6


def run(bench: Bench) -> Row:
    return bench.run_parts(PARTS)


def _storm(bench: Bench) -> Row:
    tasks, saves = bench.pick((64, 3), (2, 1))
    job = Job(
        tasks * MIB,
        tasks * 2,
        route="direct",
        large_pod=True,
        workers=tasks,
        saves=saves,
        faults=FaultPlan(Fault("error", rate=0.2)),
        faults_at_start=True,
        tpu=True,
    )
    table = Table(
        "Route direct with large_pod.gin's limits, one change a second per name, and 20% 503s for "
        "every client from the start. Fallbacks count the save of step 0 too.",
        tasks="tasks",
        wanted="saves",
        exact_steps="committed and exact",
        fallback_shards="shards that fell back to gather",
        committed="step to committed, s",
        requests="requests a save",
        restores="restores",
    )
    with bench.with_name_limit():
        row = table.add({"tasks": tasks, "wanted": saves, **measure(bench, job)})
    targets = Targets()
    targets.check("steps committed and exact", row.get("exact_steps", 0), ">=", saves)
    targets.check("shards that fell back", row.get("fallback_shards"), "<", tasks)
    return {"rows": table.rows, "targets": targets.rows}


def _bandwidth(bench: Bench) -> Row:
    each, faults = bench.pick(128, 1) * MIB, FaultPlan(bytes_per_second=_SPEED)
    table = Table(
        f"Route direct, {each // MIB} MiB a worker, {_SPEED / 1e6:g} MB/s a connection.",
        workers="workers",
        committed="step to committed, s",
        growth="over one worker's",
        fallback_shards="shards that fell back",
        restores="restores",
    )
    for workers in bench.pick([1, 2, 4, 8], [1, 2]):
        job = Job(each * workers, 4 * workers, route="direct", workers=workers, faults=faults)
        row = measure(bench, dataclasses.replace(job, tpu=True, pace=4, steps_before=3))
        growth = ratio(row.get("committed"), (table.rows or [row])[0].get("committed"))
        table.add({"workers": workers, "growth": growth, **row})
    growths = [row["growth"] for row in table.rows]
    targets = Targets()
    worst = None if None in growths else max(growths)
    targets.check("direct: slowest commit / one worker's", worst, "<=", 1.5)
    return {"rows": table.rows, "targets": targets.rows}


def _large(bench: Bench) -> Row:
    table = Table(
        "Route gather from workers that hold one variable each, with the speed not capped. The "
        "restore checks names, shapes and every value.",
        mib="MiB",
        variables="workers",
        extra_mib="client's extra memory, MiB",
        staged_per_gib="to staged, s / GiB",
        committed_per_gib="to committed, s / GiB",
        restores="restores",
    )
    for mib, workers in bench.pick([(512, 1), (2304, 1), (4096, 4)], [(40, 1)]):
        job = Job(mib * MIB, workers, route="gather", workers=workers, steps_before=3)
        row = measure(bench, job, baseline(bench, job))
        spans = row["saves"][-1]["spans"] if "saves" in row else {}
        staged = spans["staging"][1] if "staging" in spans else None
        row["staged_per_gib"] = ratio(staged, job.size / GIB)
        row["committed_per_gib"] = ratio(row.get("committed"), job.size / GIB)
        table.add(row)
    targets = Targets()
    for row in table.rows:
        name = f"{row['mib']:g} MiB: client's extra memory, MiB"
        targets.check(name, row.get("extra_mib"), "<", 1024)
    return {"rows": table.rows, "targets": targets.rows}


def _first_save(bench: Bench) -> Row:
    tasks, ops = bench.pick((64, bench.options.ops), (2, 1000))
    table = Table(
        f"The first save of {tasks} tasks, in mid-training, on a graph with {ops:,} idle ops. "
        "Training is held up by what all steps lose until the commit. Start-up runs from the "
        "built model to the end of the first step, and holds our graph passes.",
        contender="",
        lost="training held up, s",
        committed="step to committed, s",
        startup="start-up, s",
        graph_passes="graph passes",
        fallback_shards="shards that fell back",
        restores="restores",
    )
    job = Job(tasks * MIB, tasks * 2, route="direct", large_pod=True, workers=tasks, tpu=True)
    job = dataclasses.replace(job, idle_ops=ops, cold=True, pace=4)
    ours, stock = (
        table.add(measure(bench, dataclasses.replace(job, contender=name)))
        if name in (bench.options.only or [name])
        else {}
        for name in ("ours", "stock")
    )
    targets = Targets()
    targets.check("held up, ours / stock", ratio(ours.get("lost"), stock.get("lost")), "<=", 0.2)
    targets.check("graph passes", ours.get("graph_passes"), "<=", 14)
    targets.check("shards that fell back", ours.get("fallback_shards"), "<=", 0)
    return {"rows": table.rows, "targets": targets.rows}


PARTS = {"storm": _storm, "bandwidth": _bandwidth, "large": _large, "first-save": _first_save}
