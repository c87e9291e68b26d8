"""Ours, as the state grows in bytes and in variables."""

from __future__ import annotations

import dataclasses

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.measure import baseline, measure
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.testing import FaultPlan

_SMALL = 16 * 1024
_FAULTS = FaultPlan(bytes_per_second=SPEED)
_MEMORY = {"buffers_mib": "memory in buffers", "beyond_snapshot_mib": "memory beyond the snapshot"}


def run(bench: Bench) -> Row:
    sizes = bench.pick([512, 1024, 2048, 5120], [4, 8])
    with bench.with_bucket_in_memory(4 * max(sizes) * MIB):  # State, snapshot, stage and bucket.
        return _run(bench, sizes)


def _run(bench: Bench, sizes: list[int]) -> Row:
    table = Table(
        f"{SPEED / 1e6:g} MB/s a connection. Set-up is recovery plus adding our ops. The variables "
        "live in the training process on both routes. Stock, which has no snapshot, shows what "
        "TensorFlow itself needs to save so many.",
        mib="MiB",
        variables="variables",
        route="route",
        setup="set-up, s",
        pause="pause, s",
        blocked="of it in the hook, s",
        committed="step to committed, s",
        beyond_snapshot_mib="memory beyond the snapshot, MiB",
        buffers_mib="buffers: peak less the memory at rest, MiB",
        restores="restores",
    )
    series: dict[str, list[Row]] = {}

    def add(name: str, job: Job, routes: list[str], base: Row) -> None:
        for route in routes:
            row = measure(bench, dataclasses.replace(job, route=route), base)
            series.setdefault(f"{name}, {route}", []).append(table.add({"route": route, **row}))

    for mib in sizes:
        job = Job(mib * MIB, faults=_FAULTS)
        add("bytes", job, ["local"], baseline(bench, job))
    for count in bench.pick([500, 5000], [20]):
        job = Job(count * _SMALL, count, faults=_FAULTS, saves=bench.pick(5, 1))
        base = baseline(bench, job)
        add("variables", job, ["local", "gather"], base)
        stock = dataclasses.replace(job, contender="stock", saves=1)
        table.add({"route": "stock", **measure(bench, stock, base)})

    targets = Targets()
    for name, rows in series.items():
        first, last = rows[0], rows[-1]
        for key in ("setup", "blocked", "committed") if len(rows) > 1 else ():
            growth = ratio(ratio(last.get(key), first.get(key)), last["mib"] / first["mib"])
            targets.check(f"{name}: growth of {key} / growth of the work", growth, "<=", 1)
        for key, label in _MEMORY.items():
            memory = [row.get(key) for row in rows]
            most = None if None in memory else max(memory)
            targets.check(f"{name}: most {label}, MiB", most, "<=", 256)
    return {"rows": table.rows, "targets": targets.rows}
