"""Accounts for each second of a run once, from what its jobs have noted. docs/report.md has why."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
from typing import Iterator, Mapping, NamedTuple, Sequence

LOSSES = ("startup", "restore", "saving", "redone", "outage", "hung", "down")
RUNNING, FINISHED, STOPPED, KILLED = "running", "finished", "stopped", "killed"

_SHORTEST_HANG, _USUAL_TIMES = 10.0, 3  # A hang lasts so many seconds, and so many usual steps.
_JITTER = 0.1  # Steps that are slower by this share are not starved.
_LONGEST_LAG = 60.0  # An outage is noticed late, and TensorFlow's reads back off beyond its end.
_QUICK_RESTART = 10.0
_ENOUGH_STRETCHES = 3
_ROUNDING = 0.01


def journal_interval(age: float) -> float:
    """Returns the seconds between a job's notes. A lost machine takes that much with it."""
    return min(60.0, max(5.0, age / 50))


class Span(NamedTuple):
    """What a job has done since its last span."""

    end: float
    step: int | None  # At the end.
    seconds: Mapping[str, float]  # By activity, or as "outage" if that waited for the bucket.
    failing: float = 0.0  # Of the seconds in training, those while the bucket failed.
    longest: float = 0.0  # The most seconds of training without a step's end. It may span spans.
    resumes: bool = False  # At the end a session begins, from `step`.
    commits: Sequence[tuple[float, int]] = ()


class JobLog(NamedTuple):
    """One `train()` call. Its times, and its spans', are on the bucket's clock."""

    launched: float
    took_over: float
    first_step: int | None
    spans: Sequence[Span]
    ending: str = KILLED
    continues: bool = False  # Its process has called `train()` before.
    unheard: float = 0.0  # For how long it may have lived on after its last span.

    @property
    def end(self) -> float:
        return self.spans[-1].end if self.spans else self.took_over

    @property
    def last_step(self) -> int | None:
        return self.spans[-1].step if self.spans else self.first_step

    @property
    def commits(self) -> list[tuple[float, int]]:
        return [commit for span in self.spans for commit in span.commits]


class Accounts(NamedTuple):
    """`kept`, `lost` and `unknown` add up to `wall`."""

    wall: float
    kept: float
    lost: dict[str, float]
    unknown: float
    evaluating: float  # Of `unknown`.
    avoidable: dict[str, float]  # The parts of `lost` on which a change could act, by cause.
    hangs: list[tuple[float, float]]

    @property
    def goodput(self) -> float | None:
        is_known = self.unknown - self.evaluating < self.wall / 2
        return min(1.0, self.kept / self.wall) if is_known else None


class _Pace(NamedTuple):
    step: float
    loop: float  # The usual time between two ends of steps. A TPU runs many in one loop.


@dataclasses.dataclass
class _Stretch:
    """The time up to a step's end, a session's start or a job's end, or between two jobs."""

    start: float
    end: float
    seconds: dict[str, float]  # At first by activity. "work" is for steps that may be kept.
    first_step: int = 0
    steps: int = 0
    failing: float = 0.0
    longest: float = 0.0
    compiles: bool = False  # It is a session's first.
    resumes_from: int | None = None  # At its end.


def account(jobs: Sequence[JobLog], kept_step: int | None) -> Accounts:
    """Sorts every second of the jobs into kept, lost and unknown.

    They come in the order of their takeovers. Steps past `kept_step` are not in the run.
    """
    by_job = [list(_stretches(job)) for job in jobs]
    everything = [stretch for stretches in by_job for stretch in stretches]
    usual_pace = _pace(everything, least=1)
    compiles = [one.longest for one in everything if one.compiles and one.steps]
    longest_compile = max(compiles, default=math.inf)
    now = began = jobs[0].launched if jobs else 0.0
    for job, stretches, successor in zip(jobs, by_job, [*jobs[1:], None]):
        pace = _pace(stretches, _ENOUGH_STRETCHES) or usual_pace
        last = stretches[-1]
        if successor and job.ending == KILLED:  # The step that it was in may have been committed.
            last.first_step, last.steps = job.last_step or 0, _steps_between(job, successor)
        for stretch in stretches:
            _judge_training(stretch, pace, longest_compile, job.ending)
            # While two jobs live, the time is that of the one which owns the run.
            now = _clip(stretch, now, successor.took_over if successor else math.inf)
        if successor and successor.launched > now:
            work = max(0.0, last.steps * pace.step - last.seconds["work"]) if pace else None
            stretches.append(_gap(job, successor, now, work))
            now = successor.launched
    return _add_up(jobs, by_job, kept_step, now - began)


def _stretches(job: JobLog) -> Iterator[_Stretch]:
    step, compiles = job.first_step, True
    yield _Stretch(job.launched, job.launched, _tally(), resumes_from=step)
    stretch = _Stretch(job.launched, job.launched, _tally())
    for span in job.spans or [Span(job.took_over, step, {"startup": job.took_over - job.launched})]:
        length, noted = span.end - stretch.end, sum(span.seconds.values())
        missing = length - noted if length - noted > _ROUNDING or not noted else 0.0
        stretch.seconds["unknown"] += missing  # A note before this one is lost.
        for activity, seconds in span.seconds.items():
            stretch.seconds[activity] += seconds and seconds / noted * (length - missing)
        stretch.end, stretch.longest = span.end, max(stretch.longest, span.longest)
        stretch.failing += span.failing
        stretch.first_step, stretch.compiles = step or 0, compiles
        if span.step is not None and (span.resumes or span.step != step):
            compiles = span.resumes or step is None or span.step < step
            if compiles:
                stretch.resumes_from = span.step
            else:
                stretch.steps = span.step - stretch.first_step
            yield stretch
            step, stretch = span.step, _Stretch(span.end, span.end, _tally())
    yield stretch


def _tally(**seconds: float) -> dict[str, float]:
    return collections.defaultdict(float, seconds)


def _pace(stretches: Sequence[_Stretch], least: int) -> _Pace | None:
    steady = [one for one in stretches if one.steps and not one.compiles]
    steady = [one for one in steady if not one.failing] or steady
    if len(steady) < least:
        return None
    step = statistics.median_low(one.seconds["training"] / one.steps for one in steady)
    return _Pace(step, statistics.median_low(one.longest for one in steady))


def _judge_training(
    stretch: _Stretch, pace: _Pace | None, longest_compile: float, ending: str
) -> None:
    """Splits the time in training into work, and waits that the steps do not explain."""
    seconds = stretch.seconds
    training = seconds.pop("training", 0.0)
    expected = min(training, stretch.steps * pace.step) if pace else training * bool(stretch.steps)
    excess = training - expected
    if excess > _JITTER * expected:
        starved = min(excess, stretch.failing + min(_USUAL_TIMES * stretch.failing, _LONGEST_LAG))
        seconds["outage"] += starved
        excess -= starved
    usual = longest_compile if stretch.compiles else pace.loop if pace else longest_compile
    if stretch.longest > max(_SHORTEST_HANG, _USUAL_TIMES * usual):
        seconds["hung"] += min(excess, stretch.longest)
        excess -= min(excess, stretch.longest)
    if stretch.compiles:
        kind = "startup"
    elif stretch.steps:
        kind = "work"
    elif stretch.resumes_from is None and ending in (RUNNING, FINISHED, STOPPED):
        kind = "kept" if ending == RUNNING else "ending"
    else:
        kind = "redone"  # The step never ended.
    seconds[kind] += excess
    seconds["work"] += expected


def _clip(stretch: _Stretch, earliest: float, latest: float) -> float:
    """Shrinks the stretch to what lies between the two, and returns up to when time is counted."""
    start, length = max(stretch.start, earliest), stretch.end - stretch.start
    end = max(start, min(stretch.end, latest))
    if end - start < length:
        for kind in stretch.seconds:
            stretch.seconds[kind] *= (end - start) / length
    stretch.start, stretch.end = start, end
    return end if end > start else earliest


def _steps_between(job: JobLog, successor: JobLog) -> int:
    """Returns how many steps were committed after the job's last sign."""
    return max(0, (successor.first_step or 0) - (job.last_step or 0))


def _gap(job: JobLog, successor: JobLog, start: float, work: float | None) -> _Stretch:
    """Explains the time from a job's last sign to the next launch. `work` is for steps in it."""
    left, steps, seconds = successor.launched - start, _steps_between(job, successor), _tally()
    is_its_own = work is not None and work <= 2 * job.unheard + _LONGEST_LAG
    if job.ending == KILLED and (is_its_own or not steps):
        seconds["work"] = min(left, work or 0.0)
        seconds["unknown"] = max(0.0, min(left, job.unheard) - seconds["work"])
        seconds["down"] = max(0.0, left - seconds["work"] - seconds["unknown"])
    elif steps:
        seconds["unknown"] = left  # A job that keeps no journal has trained.
    elif job.ending == FINISHED:
        seconds["evaluating" if successor.continues else "idle"] = left
    else:
        seconds["down"] = left
    return _Stretch(start, successor.launched, seconds, job.last_step or 0, steps)


def _add_up(
    jobs: Sequence[JobLog], by_job: list[list[_Stretch]], kept_step: int | None, wall: float
) -> Accounts:
    """Totals the stretches. It goes backwards, since a later session may have redone a step."""
    total, avoidable, hangs = _tally(), _tally(), []
    floor = math.inf if kept_step is None else kept_step
    for job, stretches in zip(reversed(jobs), reversed(by_job)):
        is_rolled_back = any(step > floor for _, step in job.commits)
        for stretch in reversed(stretches):
            seconds, steps = stretch.seconds, stretch.steps
            floor = floor if stretch.resumes_from is None else min(floor, stretch.resumes_from)
            work = seconds.pop("work", 0.0)
            share = min(1.0, max(0.0, (floor - stretch.first_step) / steps)) if steps else 1.0
            seconds["kept"] += work * share
            seconds["redone"] += work * (1 - share)
            for kind, amount in seconds.items():
                total[kind] += amount
            avoidable["unsaved"] += 0 if is_rolled_back else seconds["redone"]
            avoidable["pauses"] += seconds["saving"] if steps else 0
            avoidable["waiting"] += max(0.0, seconds["down"] - _QUICK_RESTART)
            avoidable["calls"] += seconds["startup"] + seconds["restore"] if job.continues else 0
            if seconds["hung"]:
                hangs.append((max(stretch.start, stretch.end - seconds["hung"]), stretch.end))
    total["saving"] += total["ending"]
    total["down"] += total["idle"]
    lost, unknown = {kind: total[kind] for kind in LOSSES}, total["unknown"] + total["evaluating"]
    return Accounts(wall, total["kept"], lost, unknown, total["evaluating"], avoidable, hangs[::-1])
