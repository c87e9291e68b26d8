"""Sums up what a job's training thread spends its time on, in a few spans a minute."""

from __future__ import annotations

import collections
import dataclasses
import threading

from tfckpt_hooks.events import ActivityChanged, CheckpointEvent, StepEnded
from tfckpt_hooks.formats.journal import MAX_COMMITS
from tfckpt_hooks.policy.goodput import Span, journal_interval
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.storage.connection import Connection


@dataclasses.dataclass
class _Sums:
    seconds: dict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )
    failing: float = 0.0
    longest: float = 0.0
    end: float = 0.0

    def add(self, later: _Sums) -> None:
        for kind, seconds in later.seconds.items():
            self.seconds[kind] += seconds
        self.failing += later.failing
        self.longest, self.end = max(self.longest, later.longest), later.end


class Timesheet:
    """Adds a job's time up into spans, from its events. It never holds a step or a save up.

    Spans end where steps end, so that their steps and their seconds tell the pace.
    """

    def __init__(self, connection: Connection, progress: JobProgress, age: float) -> None:
        self._clock, self._bucket, self._progress = connection.clock, connection.health, progress
        self._launched = self._clock.monotonic() - age
        self._lock = threading.Lock()
        self._spans: list[Span] = []
        self._commits: collections.deque[tuple[float, int]] = collections.deque(maxlen=MAX_COMMITS)
        self._ended_steps, self._this_step = _Sums(), _Sums()  # Neither is in a span yet.
        self._activity, self._step = progress.activity, progress.step
        self._counted = self._step_seconds = self._last_step_seconds = 0.0
        self._is_first_step = False
        connection.events.subscribe(ActivityChanged, self._hear_of_activity)
        connection.events.subscribe(StepEnded, self._hear_of_step)
        connection.events.subscribe(CheckpointEvent, self._hear_of_checkpoint)

    @property
    def age(self) -> float:
        return self._clock.monotonic() - self._launched

    def sample(self) -> None:
        """Counts the time so far. Call it often, since nobody announces that the bucket fails."""
        with self._lock:
            self._count()

    def take_spans(self, is_last: bool = False) -> list[Span]:
        """Returns the spans since the last call. A step in progress waits for the next."""
        with self._lock:
            self._count()
            had_steps = bool(self._ended_steps.seconds)
            self._cut_ended_steps()
            if is_last and self._activity == "ending" and self._progress.has_begun:
                self._step = max(self._step or 0, self._progress.current_step)
            if is_last or not had_steps:
                self._cut_this_step()
            spans, self._spans = self._spans, []
            return spans

    def _hear_of_activity(self, changed: ActivityChanged) -> None:
        with self._lock:
            self._count()
            if (self._activity, changed.activity) == ("startup", "training"):
                self._cut_ended_steps()
                self._step, self._is_first_step = self._progress.first_step, True
                self._cut_this_step(resumes=True)
                self._step_seconds = 0.0
            self._activity = changed.activity

    def _hear_of_step(self, ended: StepEnded) -> None:
        with self._lock:
            self._count()
            seconds, self._step_seconds = self._step_seconds, 0.0
            is_slow = seconds > journal_interval(self._counted) / 2 + 3 * self._last_step_seconds
            if self._is_first_step or is_slow:  # It must not blur the pace of the others.
                self._cut_ended_steps()
                self._step = ended.step
                self._cut_this_step()
            else:
                self._ended_steps.add(self._this_step)
                self._step, self._this_step = ended.step, _Sums()
            self._is_first_step, self._last_step_seconds = False, seconds

    def _hear_of_checkpoint(self, event: CheckpointEvent) -> None:
        if event.kind == "committed" and event.step is not None:
            with self._lock:
                self._commits.append((self.age, event.step))

    def _count(self) -> None:
        now, sums, kind = self.age, self._this_step, str(self._activity)
        seconds, self._counted = now - self._counted, now
        is_failing = self._bucket.is_failing
        if kind == "training":  # Only the steps can tell whether this waits for the bucket.
            self._step_seconds += seconds
            sums.failing += seconds * is_failing
        elif is_failing and kind != "evaluating":
            kind = "outage"
        sums.seconds[kind] += seconds
        sums.longest, sums.end = self._step_seconds, now

    def _cut_ended_steps(self) -> None:
        if self._ended_steps.seconds:
            self._cut(self._ended_steps)
            self._ended_steps = _Sums()

    def _cut_this_step(self, resumes: bool = False) -> None:
        self._cut(self._this_step, resumes)
        self._this_step = _Sums()

    def _cut(self, sums: _Sums, resumes: bool = False) -> None:
        seconds, commits = dict(sums.seconds), list(self._commits)
        self._commits.clear()
        span = Span(sums.end, self._step, seconds, sums.failing, sums.longest, resumes, commits)
        self._spans.append(span)
