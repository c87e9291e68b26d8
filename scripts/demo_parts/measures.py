"""Turns what was seen of a run into the numbers that the demo prints."""

import re
import statistics
from dataclasses import dataclass, field
from typing import Dict, List, Optional, Set

# A gap between two steps is a pause when it is this many times the usual one.
PAUSE_FACTOR = 10

STEP = re.compile(r"step, tf_loss\[[^\]]*\]\[(\d+)\]")
SAVE_BEGUN = re.compile(r"INFO:tensorflow:Saving checkpoints for (\d+) into")
SAVE_DONE = re.compile(
    r"INFO:tensorflow:Calling checkpoint listeners after saving checkpoint (\d+)"
)


@dataclass
class Run:
    """One run, as its log and its bucket showed it."""

    planned_steps: int
    planned_saves: Set[int]
    step_times: List[float] = field(default_factory=list)
    steps_run: int = 0
    highest_printed_step: int = 0
    saves_begun: List[int] = field(default_factory=list)
    saves_done: List[int] = field(default_factory=list)
    # Step to its .index, which holds a checksum of every tensor.
    bucket_before_outage: Dict[int, bytes] = field(default_factory=dict)
    bucket_at_end: Dict[int, bytes] = field(default_factory=dict)
    refused_requests: int = 0
    exit_time: float = 0.0
    exit_status: Optional[int] = None

    def read(self, line, now):
        for step in STEP.findall(line):
            self.step_times.append(now)
            self.steps_run += 1
            self.highest_printed_step = max(self.highest_printed_step, int(step))
        self.saves_begun += map(int, SAVE_BEGUN.findall(line))
        self.saves_done += map(int, SAVE_DONE.findall(line))

    @property
    def steps_redone(self):
        # Lines are counted, since the number in them races with its increment and may be one low.
        reached = self.planned_steps if self.exit_status == 0 else self.highest_printed_step
        return max(0, self.steps_run - reached)

    @property
    def overwritten(self):
        """Checkpoints that were safe in the bucket and now hold other weights."""
        before = self.bucket_before_outage
        return {s for s, index in self.bucket_at_end.items() if before.get(s, index) != index}

    @property
    def never_arrived(self):
        """Checkpoints that are absent, or whose save failed, so that a redone step stands in."""
        failed = {
            s for s in self.saves_begun if self.saves_begun.count(s) > self.saves_done.count(s)
        }
        absent = self.planned_saves - set(self.bucket_at_end)
        return absent | (failed - set(self.bucket_before_outage))

    @property
    def lost(self):
        return self.overwritten | self.never_arrived

    @property
    def seconds_paused(self):
        gaps = [b - a for a, b in zip(self.step_times, self.step_times[1:])]
        usual = statistics.median(gaps)
        return sum(gap for gap in gaps if gap > PAUSE_FACTOR * usual)

    @property
    def seconds_after_last_step(self):
        return self.exit_time - self.step_times[-1]

    @property
    def seconds_from_first_step(self):
        return self.exit_time - self.step_times[0]
