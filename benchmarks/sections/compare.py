"""Saves by each contender, with the bucket healthy, flaky and down."""

from __future__ import annotations

import dataclasses
import math

from benchmarks import timeline
from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.measure import baseline, measure
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.upload import staged_file
from tfckpt_hooks import RateLimit
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import Fault, FaultPlan

SPEED = 25e6
CONDITIONS = ["healthy", "errors", "outage"]
LIMITS = ["memcpy", "sockets"]
CONTENDERS = ["ours", "transfer", "async", "stock", "tuned", "unsharded"]
# A save through TensorFlow's client takes a minute or so, so only the close rivals are repeated.
_REPEATED = ["ours", "transfer"]
_SAVES = {"healthy": 5, "errors": 9, "outage": 5}
_TUNED = {
    "GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": "100000",
    "GCS_RETRY_CONFIG_MAX_DELAY_TIME_US": "2000000",
    "GCS_RETRY_CONFIG_MAX_RETRIES": "1000",
}
_CHUNKS_PER_CONNECTION = [1, 4]
_COLUMNS = {
    "contender": "",
    "save_count": "saves",
    "pause": "pause, s",
    "blocked": "of it in the hook, s",
    "lost": "training lost, s",
    "committed": "step to committed, s",
    "committed_range": "its range",
    "extra_mib": "extra memory, MiB",
    "requests": "requests",
    "sent_over_stored": "sent / stored",
    "step_seconds": "ordinary step, s",
    "step_spread": "its deviation, s",
    "restores": "restores",
}


def run(bench: Bench) -> Row:
    job = Job(bench.pick(GIB, 16 * MIB))
    saves = max(_SAVES[name] for name in bench.options.conditions or CONDITIONS)
    # Every save stays for the restore, beside the state, its snapshot and the staged copy.
    with bench.with_bucket_in_memory((saves + 3) * job.size):
        return _run(bench, job)


def _run(bench: Bench, job: Job) -> Row:
    options, outage = bench.options, bench.pick(20, 2)
    conditions = {
        "healthy": ("A healthy bucket", []),
        "errors": ("30% of requests get 503", [Fault("error", rate=0.3)]),
        "outage": (f"Down for {outage} s from the saving step", [Fault("error", seconds=outage)]),
    }
    title = f"{job.size // MIB} MiB in {job.variables} variables, {SPEED / 1e6:g} MB/s a connection"
    print(
        f"\n{title}. A step writes every variable, and waits as if for an accelerator. The limit "
        "of one change a second per name is off, as stock's temporary files would trip it. "
        "`tuned` is stock with 1,000 retries of 0.1 to 2 s. `transfer` is a local save and then "
        "transfer_manager, with the better of two chunk sizes. Rows of several saves give medians."
    )
    names = options.only or [*CONTENDERS, *LIMITS]
    base = baseline(bench, job) if set(names) & set(CONTENDERS) else {}
    rows: list[Row] = []
    for condition in options.conditions or CONDITIONS:
        caption, faults = conditions[condition]
        job = dataclasses.replace(job, faults=FaultPlan(*faults, bytes_per_second=SPEED))
        table = Table(f"{caption}:", **_COLUMNS)
        for name in names:
            if name in LIMITS:
                if condition == "healthy":
                    table.add({"condition": condition, **_limit(bench, job, name)})
            else:
                saves = bench.pick(_SAVES[condition], 1) if name in _REPEATED else 1
                row = _contend(bench, dataclasses.replace(job, contender=name, saves=saves), base)
                table.add({"condition": condition, **row})
        rows += table.rows
    timeline.draw(rows, title, options.out / "timeline.png")
    return {"baseline": base, "rows": rows, "targets": _targets(rows)}


def _contend(bench: Bench, job: Job, base: Row) -> Row:
    if job.contender != "transfer":
        return measure(bench, job, base, _TUNED if job.contender == "tuned" else None)
    tries = {
        chunks: measure(bench, dataclasses.replace(job, chunks_per_connection=chunks), base)
        for chunks in _CHUNKS_PER_CONNECTION
    }
    seconds = {chunks: row.get("committed") for chunks, row in tries.items()}
    best = min(tries, key=lambda chunks: seconds[chunks] or math.inf)
    return {**tries[best], "committed_by_chunks_per_connection": seconds}


def _limit(bench: Bench, job: Job, name: str) -> Row:
    if name == "memcpy":
        row = bench.child("limits.memcpy", size=job.size, variables=job.variables)
    else:
        part_size = job.size // RateLimit().max_concurrency
        with staged_file(bench, job.size) as (path, _):
            row = bench.child("limits.sockets", path=path, part_size=part_size, faults=job.faults)
        row["committed"] = row.get("seconds")
    bench.free()
    return {"contender": name, **row}


def _targets(rows: list[Row]) -> list[Row]:
    healthy = {row["contender"]: row for row in rows if row["condition"] == "healthy"}
    ours, stock, memcpy = (healthy.get(name, {}) for name in ("ours", "stock", "memcpy"))
    # Noise in the steps can make the difference smaller than the call that it contains.
    pause = max(ours["pause"], ours["blocked"]) if "pause" in ours else None
    targets = Targets()
    targets.check("pause, stock / ours", ratio(stock.get("pause"), pause), ">=", 100)
    targets.check("pause, ours / memcpy", ratio(pause, memcpy.get("pause")), "<=", 2.5)
    sooner = ratio(stock.get("committed"), ours.get("committed"))
    targets.check("step to committed, stock / ours", sooner, ">=", 5)
    for own in (row for row in rows if row["contender"] == "ours"):
        condition = own["condition"]
        rivals = [
            (row["committed"], row["contender"])
            for row in rows
            if row["condition"] == condition and row is not own
            if row["contender"] in CONTENDERS and row.get("committed")
        ]
        seconds, rival = min(rivals, default=(None, "none"))
        name = f"{condition}: step to committed, best alternative ({rival}) / ours"
        targets.check(name, ratio(seconds, own.get("committed")), ">", 1)
        if condition == "errors":
            transfer = [
                r for r in rows if (r["condition"], r["contender"]) == (condition, "transfer")
            ]
            fastest = transfer[0].get("fastest") if transfer else None
            name = "errors: transfer's fastest save / our slowest"
            targets.check(name, ratio(fastest, own.get("slowest")), ">", 1)
        if condition == "outage":
            targets.check("outage: sent / stored", own.get("sent_over_stored"), "<=", 1.2)
        name = f"{condition}: memory beyond the snapshot, MiB"
        targets.check(name, own.get("beyond_snapshot_mib"), "<=", 256)
    return targets.rows
