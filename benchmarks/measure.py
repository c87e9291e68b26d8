"""One training measurement, from its processes to its row of figures."""

from __future__ import annotations

import dataclasses
import statistics

from benchmarks.harness import Bench, Row
from benchmarks.job import Job
from benchmarks.report import ratio
from tfckpt_hooks.policy.units import MIB


def baseline(bench: Bench, job: Job, env: dict[str, str] | None = None) -> Row:
    """The same training without saves."""
    job = dataclasses.replace(_with_options(bench, job), contender="none", faults=None)
    row = bench.child(_child(job), env=env, job=job)
    bench.free()
    return row


def measure(
    bench: Bench, job: Job, base: Row | None = None, env: dict[str, str] | None = None
) -> Row:
    job = _with_options(bench, job)
    row = bench.child(_child(job), bench.pick(3600 if job.idle_ops else 900, 150), env, job=job)
    if "saves" in row:
        steps = [save["step"] for save in row["saves"]]
        row = {**bench.child("restore.check", job=job, steps=steps), **row}
        each = [_figures(save, row.get("stored_bytes")) for save in row["saves"]]
        for key in each[0]:
            values = [figures[key] for figures in each]
            row[key] = None if None in values else statistics.median(values)
        row["save_count"] = len(each)
        seconds = [figures["committed"] for figures in each]
        if len(seconds) > 1 and None not in seconds:
            row["fastest"], row["slowest"] = min(seconds), max(seconds)
            row["committed_range"] = f"{min(seconds):.1f} to {max(seconds):.1f}"
        row["buffers_mib"] = (row["peak_bytes"] - row["saves"][0]["resident_before"]) / MIB
        if base and "peak_bytes" in base:
            row["extra_mib"] = (row["peak_bytes"] - base["peak_bytes"]) / MIB
            snapshot = job.size if job.contender == "ours" and not job.workers else 0
            row["beyond_snapshot_mib"] = row["extra_mib"] - snapshot / MIB
    bench.free()
    return {"contender": job.contender, "mib": job.size / MIB, "variables": job.variables, **row}


def _child(job: Job) -> str:
    return "tpu.run" if job.tpu else "training.run"


def _with_options(bench: Bench, job: Job) -> Job:
    return dataclasses.replace(
        job,
        idle=job.pace * bench.options.idle / bench.pick(1, 10),
        resource=not bench.options.ref_variables,
    )


def _figures(save: Row, stored_bytes: int | None) -> Row:
    ordinary = statistics.median(save["steps_before"])
    excess = [seconds - ordinary for seconds in save["steps_after"]]
    return {
        "step_seconds": ordinary,
        "step_spread": statistics.pstdev(save["steps_before"]),
        "pause": sum(excess[:2]),
        "lost": sum(excess),
        "blocked": save["spans"]["paused"][1] - save["spans"]["paused"][0],
        "mesh_copy": save["mesh_copy"],
        "committed": save["committed"],
        "last_byte": save["last_byte"],
        "requests": save["requests"],
        "sent_over_stored": ratio(save["sent_bytes"] / save["checkpoints"], stored_bytes),
    }
