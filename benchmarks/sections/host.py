"""All the state on one host: a remote worker on the TPU branch, or a busy process."""

from __future__ import annotations

import dataclasses
from itertools import product

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.measure import baseline, measure
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks import RateLimit
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import FaultPlan
from tfckpt_hooks.training.routes.choice import choose_route

# By default glibc keeps freed tensors, which hides what is in use.
_ALLOCATORS = {"default": {}, "giving back": {"MALLOC_MMAP_THRESHOLD_": str(MIB)}}
_CAPPED = FaultPlan(bytes_per_second=SPEED)
# A real TPU's step takes no CPU from its host, so the pretend one's are further apart.
_ON_TPU = {"workers": 1, "tpu": True, "pace": 4, "steps_before": 3, "faults": _CAPPED}


def run(bench: Bench) -> Row:
    return bench.run_parts(PARTS)


def _models(size: int) -> dict[str, Job]:
    """Variables of 8 MiB are those of T5-Large."""
    return {
        "mesh, 128 variables": Job(size, 128, mesh=True, route="direct", **_ON_TPU),
        "plain, 1 variable": Job(size, 1, route="direct", **_ON_TPU),
    }


def _memory(bench: Bench) -> Row:
    size = bench.pick(GIB, 16 * MIB)
    table = Table(
        "The peak of a host's memory and temporary files together, over that of as many steps "
        "without saves but with mesh's copies to its masters.",
        model="",
        allocator="",
        host_extra="host's extra, MiB",
        temporary_mib="of it files, MiB",
    )
    checks = []
    for (allocator, env), (model, job) in product(_ALLOCATORS.items(), _models(size).items()):
        job, extra = dataclasses.replace(job, saves=bench.pick(3, 1)), None
        row = measure(bench, job, env=env)
        if "host_mib" in row:
            # The pretend TPU's steps allocate on the host, so both sides take as many.
            steps = sum(len(save["steps_before"] + save["steps_after"]) for save in row["saves"])
            unsaved = baseline(bench, dataclasses.replace(job, steps_before=steps), env)
            extra = row["host_mib"] - unsaved["host_mib"]
        table.add({"model": model, "allocator": allocator, "host_extra": extra, **row})
        bound = (GIB + (0 if job.mesh else size)) / MIB
        checks.append((f"{model}, {allocator}: MiB", extra, "<=", bound))
    targets = Targets()
    for check in checks:
        targets.check(*check)
    return {"rows": table.rows, "targets": targets.rows}


def _remote(bench: Bench) -> Row:
    size = bench.pick(GIB, 16 * MIB)
    table = Table(
        f"{size // MIB} MiB on one remote worker, {SPEED / 1e6:g} MB/s a connection. The pause "
        "is the time in the saver hook, with mesh's copy to the masters. Lost adds what later "
        "steps lose, which here share their cores with the upload and the bucket.",
        model="",
        contender="",
        save_count="saves",
        blocked="pause, s",
        own_pause="without mesh's copy, s",
        lost="lost, s",
        committed="step to committed, s",
        committed_range="its range",
        restores="restores",
    )
    checks = []
    for model, job in _models(size).items():
        for contender, saves in [("ours", bench.pick(5, 1)), ("stock", 1)]:
            row = measure(bench, dataclasses.replace(job, contender=contender, saves=saves))
            if "error" not in row:
                row["own_pause"] = row["blocked"] - row["mesh_copy"]
            table.add({"model": model, **row})
        ours, stock = table.rows[-2:]
        checks += [
            (f"{model}: {key}, stock / ours", ratio(stock.get(key), ours.get(key)), ">=", bound)
            for key, bound in [("committed", 5), ("blocked", 100)]
        ]
    targets = Targets()
    for check in checks:
        targets.check(*check)
    return {"rows": table.rows, "targets": targets.rows}


def _connections(bench: Bench) -> Row:
    size, connections = bench.pick(GIB, 16 * MIB), RateLimit().connections_per_host
    limit = size / connections / SPEED
    table = Table(
        f"{size // MIB} MiB on one remote worker, by route direct. The time runs from the start of "
        f"the pause. The limit is what {connections} connections of {SPEED / 1e6:g} MB/s need.",
        model="",
        contender="",
        save_count="saves",
        last_byte="until the last byte is up, s",
        over_limit="over the limit",
        committed="to committed, s",
        restores="restores",
    )
    table.add({"contender": "limit", "last_byte": limit})
    targets = {}
    for contender in bench.options.only or ("ours", "stock"):
        models = list(_models(size).items())
        # Stock has one connection, whatever the model.
        for model, job in models if contender == "ours" else models[:1]:
            saves = bench.pick(3, 1) if contender == "ours" else 1
            with bench.with_bucket_in_memory((saves + 1) * size):
                row = measure(bench, dataclasses.replace(job, contender=contender, saves=saves))
            row = table.add(
                {"model": model, "over_limit": ratio(row.get("last_byte"), limit), **row}
            )
            if contender == "ours":
                targets[f"{model}: last byte / limit"] = row["over_limit"]
    verdicts = Targets()
    for name, measured in targets.items():
        verdicts.check(name, measured, "<=", 1.3)
    return {"rows": table.rows, "targets": verdicts.rows}


def _routes(bench: Bench) -> Row:
    table = Table(
        "Step to committed by each route. Four workers have slower connections, or the cores of "
        "one machine would be the limit.",
        workers="workers",
        speed="MB/s a connection",
        mib="MiB",
        gather="gather, s",
        direct="direct, s",
        auto="auto picks",
    )
    for workers, mib in bench.pick([(1, 32), (1, 1024), (4, 64), (4, 512)], [(1, 4)]):
        speed, sizes = SPEED if workers == 1 else SPEED / 5, [mib * MIB // workers] * workers
        auto = choose_route("auto", "grpc://", sizes, True, RateLimit())[0]
        row: Row = {"workers": workers, "speed": speed / 1e6, "mib": mib, "auto": auto}
        faults = FaultPlan(bytes_per_second=speed)
        for route in ("gather", "direct"):
            job = Job(mib * MIB, route=route, saves=bench.pick(3, 1), **_ON_TPU)
            row[route] = measure(
                bench, dataclasses.replace(job, workers=workers, faults=faults)
            ).get("committed")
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


def _finite(bench: Bench) -> Row:
    table = Table(
        "The check for weights that are not finite, on one remote worker.",
        on_nonfinite="on_nonfinite",
        blocked="pause, s",
        lost="lost, s",
        committed="step to committed, s",
    )
    job = Job(bench.pick(GIB, 16 * MIB), route="direct", saves=bench.pick(5, 1), **_ON_TPU)
    for setting in ("commit", "stop"):
        row = measure(bench, dataclasses.replace(job, on_nonfinite=setting))
        table.add({"on_nonfinite": setting, **row})
    without, checked = (row.get("blocked") for row in table.rows)
    targets = Targets()
    targets.check("pause, with the check / without", ratio(checked, without), "<=", 1.25)
    return {"rows": table.rows, "targets": targets.rows}


PARTS = {
    "remote": _remote,
    "connections": _connections,
    "finite": _finite,
    "memory": _memory,
    "routes": _routes,
    "busy": _busy,
}
