"""The words and rows of a report, which the terminal and the page share."""

from __future__ import annotations

import datetime
from typing import NamedTuple

from tfckpt_hooks.operations.report import JobReport, RunReport
from tfckpt_hooks.policy.units import count

JOB_COLUMNS = ("JOB", "STARTED (UTC)", "LASTED", "STEPS", "HOST", "ENDING")
_MEANINGS = {
    "kept": "steps that are in the run",
    "startup": "imports, building the graph, compiling",
    "restore": "reading a checkpoint",
    "saving": "pauses for saves, and waits for the last commit",
    "redone": "steps that were trained and not kept",
    "outage": "waiting for the bucket",
    "hung": "the step stood still",
    "down": "no job was running",
    "evaluating": "evaluation, and the time between train() calls",
    "unknown": "no journal tells",
}
_CAUSES = {
    "signal": "by a signal",
    "diverged": "(diverged)",
    "taken_over": "(taken over)",
    "refused": "(a setting was refused)",
    "bucket": "(the bucket)",
}


class Part(NamedTuple):
    name: str
    time: str
    share: float
    meaning: str


def headline(report: RunReport) -> str:
    goodput = "is unknown" if report.goodput is None else f"{report.goodput:.1%}"
    jobs = f", in {count(len(report.jobs), 'job')}" if report.jobs else ""
    return f"Goodput {goodput} over {duration(report.wall)}{jobs}."


def parts(report: RunReport) -> list[Part]:
    """Returns the parts of the wall time. Where nothing is known, none is claimed to be 0."""
    known = {"kept": report.kept, **report.lost}
    others = {"evaluating": report.evaluating, "unknown": report.unknown - report.evaluating}
    shown = {name: seconds for name, seconds in others.items() if seconds >= 0.05}
    shown = {**known, **shown} if any(known.values()) else shown
    return [
        Part(name, duration(seconds), seconds / report.wall, _MEANINGS[name])
        for name, seconds in shown.items()
    ]


def job_row(number: int, job: JobReport) -> list[str]:
    first, last = ("?" if step is None else f"{step:,}" for step in (job.first_step, job.last_step))
    ending = "killed, or its machine lost" if job.ending == "killed" else job.ending
    ending = " ".join(filter(None, [ending, _CAUSES.get(job.cause or "")]))
    return [
        str(number),
        "unknown" if job.started is None else f"{utc(job.started):%Y-%m-%d %H:%M:%S}",
        "unknown" if job.started is None else duration(job.ended - job.started),
        f"{first} to {last}",
        job.host or "unknown",
        f"{ending}: {job.error}" if job.error else ending,
    ]


def conclusion(report: RunReport) -> str | None:
    advice = report.advice
    return f"To save up to {duration(advice.seconds)}: {advice.change}" if advice else None


def utc(time: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(time, datetime.timezone.utc)


def duration(seconds: float) -> str:
    """Formats a time in two units, so that the parts can be seen to add up."""
    for large, small, length, ratio in [("d", "h", 3600, 24), ("h", "min", 60, 60)]:
        whole, rest = divmod(round(seconds / length), ratio)
        if whole:
            return f"{whole} {large} {rest} {small}"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"
