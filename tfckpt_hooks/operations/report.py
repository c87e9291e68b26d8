"""Says where a run's time went, from its jobs' journals, its heartbeat and its checkpoints."""

# The public records' annotations are also read at run time, on Python 3.8.
# ruff: noqa: UP006, UP045

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import Mapping, Optional, Sequence, Tuple

from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.history import Job, read_history
from tfckpt_hooks.policy.advice import best_change
from tfckpt_hooks.policy.goodput import RUNNING, JobLog, account
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import reader_of
from tfckpt_hooks.storage.connection import Connection

_SAME_OUTAGE = 2.0  # Failures that are no more seconds apart.


@dataclass(frozen=True)
class JobReport:
    """One `train()` call. Times are Unix seconds on the bucket's clock, and None is unknown."""

    host: Optional[str]
    started: Optional[float]
    ended: float  # Or when it was last heard from.
    first_step: Optional[int]
    last_step: Optional[int]
    ending: str  # "running", "finished", "stopped", "failed" or "killed".
    cause: Optional[str]  # "signal", "diverged", "taken_over", "refused", "bucket" or "error".
    error: Optional[str]
    progress: Tuple[Tuple[float, int], ...] = field(repr=False)  # Times and steps.


@dataclass(frozen=True)
class Advice:
    change: str
    seconds: float  # The most that it would have saved.


@dataclass(frozen=True)
class RunReport:
    """Where the time went, in seconds: `kept`, `lost` and `unknown` add up to `wall`."""

    goodput: Optional[float]  # `kept` as a share of `wall`. None if most of that is unknown.
    wall: float  # From the first job's launch to the last one's last sign.
    kept: float
    lost: Mapping[str, float]  # startup, restore, saving, redone, outage, hung and down.
    unknown: float
    evaluating: float  # The part of `unknown` in evaluation, or between two `train()` calls.
    jobs: Tuple[JobReport, ...]
    advice: Optional[Advice]
    notes: Tuple[str, ...]  # What the report could not know, and why.
    commits: Tuple[Tuple[float, int], ...] = field(repr=False)  # Times and steps.
    outages: Tuple[Tuple[float, float], ...] = field(repr=False)  # Starts and ends.
    hangs: Tuple[Tuple[float, float], ...] = field(repr=False)


def report(connection: Connection) -> RunReport:
    reader = reader_of(connection)
    jobs, notes = read_history(connection, reader)
    view = take_inventory(reader, connection.location).require_run()
    logs = [job.log for job in jobs if job.has_journal]
    commits = [commit for log in logs for commit in log.commits]
    noted = {step for _, step in commits}
    stored = [(one.updated, one.step) for one in view.steps if one.has_all_files]
    commits += [commit for commit in stored if commit[1] not in noted]

    latest = names.step_of(view.latest_prefix or "")
    kept_step = max((step for _, step in stored), default=0) if latest == names.NO_STEP else latest
    is_live = bool(logs) and logs[-1].ending == RUNNING
    accounts = account(logs, None if is_live else kept_step)
    if not logs:
        times = [time for time, _ in stored] + [job.log.end for job in jobs]
        wall = max(times, default=0.0) - min(times, default=0.0)
        accounts = accounts._replace(wall=wall, unknown=wall)
        notes.append("No job has left a journal. Stock TensorFlow and earlier releases keep none.")
    elif logs[0].first_step:
        notes.append(f"The time of the steps up to {logs[0].first_step:,} is in no journal.")
    if logs and not is_live and kept_step > (logs[-1].last_step or 0):
        notes.append(f"The time of the steps after {logs[-1].last_step or 0:,} is in no journal.")
    advice = best_change(accounts, logs)
    return RunReport(
        goodput=accounts.goodput,
        wall=accounts.wall,
        kept=accounts.kept,
        lost=types.MappingProxyType(accounts.lost),
        unknown=accounts.unknown,
        evaluating=accounts.evaluating,
        jobs=tuple(map(_describe, jobs)),
        advice=Advice(advice[1], advice[0]) if advice else None,
        notes=tuple(notes),
        commits=tuple(sorted(commits)),
        outages=tuple(_outages(logs)),
        hangs=tuple(accounts.hangs),
    )


def _describe(job: Job) -> JobReport:
    log = job.log
    return JobReport(
        host=job.host,
        started=log.launched if job.has_journal else None,
        ended=log.end,
        first_step=log.first_step,
        last_step=log.last_step,
        ending=log.ending,
        cause=job.cause,
        error=job.error or None,
        progress=tuple((span.end, span.step) for span in log.spans if span.step is not None),
    )


def _outages(logs: Sequence[JobLog]) -> list[tuple[float, float]]:
    """Returns when the bucket failed, whether or not that held training up."""
    found: list[tuple[float, float]] = []
    for log in logs:
        start = log.launched
        for span in log.spans:
            seconds = min(span.end - start, span.failing + span.seconds.get("outage", 0.0))
            # A span does not say where in it they lie.
            if seconds and found and start - found[-1][1] <= _SAME_OUTAGE:
                found[-1] = found[-1][0], max(found[-1][1], start + seconds)
            elif seconds:
                found.append((span.end - seconds, span.end))
            start = span.end
    return [(start, end) for start, end in found if end - start >= _SAME_OUTAGE]
