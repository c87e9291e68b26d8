"""A resume from a checkpoint that stock wrote, beside stock's."""

from __future__ import annotations

import dataclasses
import shutil

from benchmarks.harness import MODEL_DIR, Bench, Row
from benchmarks.job import Job
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import Fault, FaultPlan

_HEALTHY = FaultPlan(bytes_per_second=SPEED)
_STORM = FaultPlan(Fault("error", rate=0.3), bytes_per_second=SPEED)
# The job, each variable's small companions, and how many times sooner than stock it should be.
_CASES = {
    "local": (Job(GIB, 64), 0, 6),
    "local-single": (Job(GIB, 1), 0, 4),
    "worker": (Job(GIB, 64, workers=1), 0, 6),
    "worker-single": (Job(GIB, 1, workers=1), 0, 4),
    "errors": (Job(GIB, 64, faults=_STORM), 0, 6),
    "worker-errors": (Job(GIB, 64, workers=1, faults=_STORM), 0, 6),
    "small-tensors": (Job(GIB, 256, workers=8), 4, 1),
    "local-5gib": (Job(5 * GIB, 320), 0, None),
    "worker-5gib": (Job(5 * GIB, 320, workers=1), 0, None),
}
PARTS = list(_CASES)


def run(bench: Bench) -> Row:
    table = Table(
        f"{SPEED / 1e6:g} MB/s a connection; workers are on the TPU branch. The time runs from the "
        "built model to the restored session, with all that either side does in between. Ours is "
        "the run of median time. Memory is the client's peak plus the worst worker's.",
        case="",
        contender="",
        seconds="seconds",
        range="its range",
        read_over_stored="read / stored",
        beyond_variables_mib="memory beyond the variables, MiB",
        graph_passes="graph passes",
        exact="exact",
    )
    checks = []
    for case in bench.options.parts or _CASES:
        job, small, sooner = _CASES[case]
        job = dataclasses.replace(
            job,
            size=job.size // bench.pick(1, 64),
            faults=job.faults or _HEALTHY,
            resource=not bench.options.ref_variables,
        )
        with bench.with_bucket_in_memory(2 * job.size):
            rows = _measure(bench, job, small, with_stock=job.size <= GIB)
        ours, stock = (
            table.add({"case": case, **rows[name]}) if name in rows else {}
            for name in ("ours", "stock")
        )
        if sooner:
            checks.append(
                (
                    f"{case}: stock / ours",
                    ratio(stock.get("seconds"), ours.get("seconds")),
                    ">=",
                    sooner,
                )
            )
        checks.append((f"{case}: read / stored", ours.get("read_over_stored"), "<=", 1.2))
        checks.append((f"{case}: MiB", ours.get("beyond_variables_mib"), "<=", GIB / MIB))
        if ours.get("graph_passes") and stock.get("graph_passes"):
            checks.append(
                (f"{case}: more passes", ours["graph_passes"] - stock["graph_passes"], "<=", 2)
            )
    targets = Targets()
    for check in checks:
        targets.check(*check)
    return {"rows": table.rows, "targets": targets.rows}


def _measure(bench: Bench, job: Job, small: int, with_stock: bool) -> dict[str, Row]:
    def child(**changes: object) -> Row:
        row = bench.child("resuming.run", job=dataclasses.replace(job, **changes), small=small)
        shutil.rmtree(bench.work)
        return row

    def typical(name: str) -> Row:
        repeats = (bench.options.repeats or bench.pick(3, 1)) if name == "ours" else 1
        rows = [child(contender=name) for _ in range(repeats)]
        rows.sort(key=lambda row: row.get("seconds", 0))
        if repeats == 1 or "seconds" not in rows[0]:
            return rows[0]
        spread = f"{rows[0]['seconds']:.1f} to {rows[-1]['seconds']:.1f}"
        return {**rows[repeats // 2], "range": spread}

    child(contender="none", faults=None)
    assert bench.emulator.names(f"{MODEL_DIR}/model.ckpt-0.index")
    names = bench.options.only or (["stock", "ours"] if with_stock else ["ours"])
    return {name: {"contender": name, **typical(name)} for name in names}
