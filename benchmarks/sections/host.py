"""All the state on one host: a remote worker on the TPU branch, or a busy process."""

from __future__ import annotations

import dataclasses

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.measure import baseline, measure
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import FaultPlan
from tfckpt_hooks.training.route_choice import choose_route

_CAPPED = FaultPlan(bytes_per_second=SPEED)
# A real TPU's step takes no CPU from its host, so the pretend one's are further apart.
_ON_TPU = {"workers": 1, "tpu": True, "pace": 4, "steps_before": 3, "faults": _CAPPED}


def run(bench: Bench) -> Row:
    return bench.run_parts(PARTS)


def _remote(bench: Bench) -> Row:
    size = bench.pick(GIB, 16 * MIB)
    table = Table(
        f"{size // MIB} MiB on one remote worker, {SPEED / 1e6:g} MB/s a connection. The pause "
        "counts mesh's copy to the masters. The host's extra is the peak of its memory and "
        "temporary files together, over that of the same training without saves.",
        model="",
        contender="",
        save_count="saves",
        pause="pause, s",
        own_pause="without mesh's copy, s",
        committed="step to committed, s",
        committed_range="its range",
        host_extra="host's extra, MiB",
        temporary_mib="of it files, MiB",
        restores="restores",
    )
    checks = []
    for model, job in {
        "mesh": Job(size, mesh=True, **_ON_TPU),
        "plain, 1 variable": Job(size, variables=1, **_ON_TPU),
    }.items():
        at_rest = baseline(bench, job).get("host_mib", 0)
        for contender, saves in [("ours", bench.pick(3, 1)), ("stock", 1)]:
            row = measure(bench, dataclasses.replace(job, contender=contender, saves=saves))
            if "error" not in row:
                # Noise in the steps can make the difference smaller than the call that it contains.
                row["pause"] = max(row["pause"], row["blocked"])
                row["own_pause"] = row["blocked"] - row["mesh_copy"]
                row["host_extra"] = row["host_mib"] - at_rest
            table.add({"model": model, **row})
        ours, stock = table.rows[-2:]
        allowed = (GIB + (0 if job.mesh else size)) / MIB
        checks += [
            (f"{model}: {key}, stock / ours", ratio(stock.get(key), ours.get(key)), ">=", bound)
            for key, bound in [("committed", 5), ("pause", 100)]
        ]
        checks.append((f"{model}: host's extra, MiB", ours.get("host_extra"), "<=", allowed))
    targets = Targets()
    for check in checks:
        targets.check(*check)
    return {"rows": table.rows, "targets": targets.rows}


def _routes(bench: Bench) -> Row:
    table = Table(
        f"Step to committed on one remote worker by each route, {SPEED / 1e6:g} MB/s a connection.",
        mib="MiB",
        gather="gather, s",
        direct="direct, s",
        auto="auto picks",
    )
    for mib in bench.pick([32, 128, 512, 1024], [4]):
        row: Row = {"mib": mib, "auto": choose_route("auto", "grpc://", mib * MIB, True)[0]}
        for route in ("gather", "direct"):
            job = Job(mib * MIB, route=route, saves=bench.pick(3, 1), **_ON_TPU)
            row[route] = measure(bench, job).get("committed")
        table.add(row)
    targets = Targets()
    for row in table.rows:
        best = min(row["gather"] or 0, row["direct"] or 0)
        targets.check(
            f"{row['mib']} MiB: auto / the faster", ratio(row[row["auto"]], best), "<=", 1.15
        )
    return {"rows": table.rows, "targets": targets.rows}


def _busy(bench: Bench) -> Row:
    table = Table(
        "In one process, with the bucket on the stage's disk, and steps that never wait.",
        contender="",
        save_count="saves",
        blocked="in the hook, s",
        lost="training lost, s",
        committed="step to committed, s",
        committed_range="its range",
        restores="restores",
    )
    job = Job(bench.pick(GIB, 16 * MIB), faults=_CAPPED, pace=0)
    ours = table.add(measure(bench, dataclasses.replace(job, saves=bench.pick(5, 1))))
    stock = table.add(measure(bench, dataclasses.replace(job, contender="stock")))
    targets = Targets()
    sooner = ratio(stock.get("committed"), ours.get("committed"))
    targets.check("step to committed, stock / ours", sooner, ">=", 5)
    return {"rows": table.rows, "targets": targets.rows}


PARTS = {"remote": _remote, "routes": _routes, "busy": _busy}
