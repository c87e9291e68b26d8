"""What a `Run` returns. Sizes are bytes, and times Unix seconds. Later releases may add fields.

A `step` is None for a checkpoint whose name ends in no number. A `label` is what messages call a
checkpoint: "step 100", or its name. A `remedy` is a command that will work, if there is one.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Optional, Tuple

from tfckpt_hooks.policy.retention import Retention


@dataclass(frozen=True)
class ProgressUpdate:
    activity: str
    done: int
    total: int
    unit: str  # "byte", "checkpoint" or "object".
    finished: bool  # The last update of this activity, also if it failed.


OnProgress = Optional[Callable[[ProgressUpdate], object]]


@dataclass(frozen=True)
class CheckpointInfo:
    step: Optional[int]
    name: str
    label: str
    path: str  # To restore.
    format: str  # "V1" or "V2".
    size: int
    saved: float  # When its snapshot was taken, if the state file says; else as `updated`.
    updated: float
    shards: Optional[int]
    whole: bool  # By its files' names. `verify` checks their contents.
    latest: bool
    pinned: bool
    retiring: bool
    scores: Mapping[str, float] = field(default_factory=dict, hash=False)
    # Of "latest", "pinned", "in use", "recent", "timed", "round", "best", "unscored", "unlisted".
    kept_for: Tuple[str, ...] = ()
    age: float = field(default=0.0, compare=False)  # Seconds since `updated`, by the bucket.


@dataclass(frozen=True)
class StagedInfo:
    step: int
    folder: str
    size: Optional[int]  # None unless it was fully written.
    refusal: Optional[str] = None  # Why no restart would commit it.


@dataclass(frozen=True)
class StageInfo:
    folder: str
    in_use: bool
    checkpoints: Tuple[StagedInfo, ...]


@dataclass(frozen=True)
class Listing:
    basename: str  # Of the checkpoints that a bare number means.
    checkpoints: Tuple[CheckpointInfo, ...]
    folder_size: int
    folder_size_is_exact: bool
    starts_from: Optional[str]  # A checkpoint in another folder, if the state file names one.
    unchecked: Optional[str]  # Why the latest could not be judged.
    stage: Optional[StageInfo]
    problems: Tuple[str, ...]
    remedy: Optional[str]


@dataclass(frozen=True)
class CheckpointVerdict:
    step: Optional[int]
    name: str
    label: str
    size: int
    problems: Tuple[str, ...]  # Proven damage.
    unknown: Optional[str] = None  # Why it could not be judged.
    nonfinite: Tuple[str, ...] = ()  # Weights with NaN or infinity, if that was checked.

    @property
    def whole(self) -> bool:
        return not self.problems and not self.unknown


@dataclass(frozen=True)
class Verification:
    checkpoints: Tuple[CheckpointVerdict, ...]
    latest: Optional[str]  # What the state file names, if that was checked.
    problems: Tuple[str, ...]  # Of the run as a whole.
    remedy: Optional[str]

    @property
    def ok(self) -> bool:
        return not self.problems and all(c.whole and not c.nonfinite for c in self.checkpoints)


@dataclass(frozen=True)
class RepairPlan:
    latest_step: Optional[int]
    latest_name: Optional[str]
    unchecked: Optional[str]  # Why that one could not be judged.
    problems: Tuple[str, ...]
    damaged: Tuple[CheckpointVerdict, ...]
    rolled_back: Tuple[int, ...]
    disowned: Tuple[int, ...]  # Steps staged here, which no restart commits afterwards.
    actions: Tuple[str, ...]  # In words. Empty if there is nothing to repair.
    obstacle: Optional[str]  # Why `apply` will refuse.
    applied: bool
    _apply: Callable[[OnProgress, bool], RepairPlan] = field(repr=False, compare=False)

    def apply(self, *, stop_job: bool = False, progress: OnProgress = None) -> RepairPlan:
        """Plans afresh, carries that out, and returns what was done.

        Beside a live job it refuses, unless it may `stop_job`.
        """
        return self._apply(progress, stop_job)


@dataclass(frozen=True)
class Leftover:
    """Objects that one save left, and that go or stay together."""

    name: str
    size: int
    updated: float
    kept_because: Optional[str] = None
    age: float = field(default=0.0, compare=False)  # Seconds since `updated`, by the bucket.


@dataclass(frozen=True)
class GcPlan:
    garbage: Tuple[Leftover, ...]
    kept: Tuple[Leftover, ...]
    size: int  # To be freed; or once `applied`, freed.
    applied: bool
    _apply: Callable[[OnProgress], GcPlan] = field(repr=False, compare=False)

    def apply(self, *, progress: OnProgress = None) -> GcPlan:
        """Deletes the `garbage`, less any object that has been written again since."""
        return self._apply(progress)


@dataclass(frozen=True)
class PrunePlan:
    doomed: Tuple[CheckpointInfo, ...]
    kept: Tuple[CheckpointInfo, ...]  # Their `kept_for` is by this plan's rules.
    size: int  # To be freed; or once `applied`, freed.
    obstacle: Optional[str]  # Why `apply` will refuse.
    applied: bool
    keep_last: int
    rules: Retention  # With `keep_last`, all that the plan goes by.
    _apply: Callable[[OnProgress], PrunePlan] = field(repr=False, compare=False)

    def apply(self, *, progress: OnProgress = None) -> PrunePlan:
        """Deletes those of the `doomed` that the rules still do not keep. Returns what was done."""
        return self._apply(progress)


@dataclass(frozen=True)
class RunStatus:
    state: str  # "running", "stalled", "finished", "stopped", "failed", "silent" or "unknown".
    host: Optional[str]
    step: Optional[int]
    heartbeat_age: Optional[float]
    committed_step: Optional[int]
    committed_age: Optional[float]
    steps_at_risk: int
    pending_steps: Tuple[int, ...]
    error: Optional[str]
    unreachable: Optional[str]  # Why the bucket could not be asked. All is then from the stage.
    problems: Tuple[str, ...]
    # The job may have trained on unheard, so `step` and `steps_at_risk` may be higher.
    is_lower_bound: bool = False

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class PushResult:
    """What a push, pull or copy did. Checkpoints are given by name."""

    published: Tuple[str, ...]
    present: Tuple[str, ...]  # Found in the run already.
    latest: Optional[str]
    problems: Tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class TensorInfo:
    checkpoint: str
    name: str
    shape: Tuple[int, ...]
    dtype: str  # Such as "bfloat16".
    size: int
    is_slot: bool  # An optimizer's state, as far as its name tells.


@dataclass(frozen=True)
class ExportResult:
    path: str
    checkpoints: Tuple[str, ...]
    tensors: Tuple[str, ...]
    size: int
    problems: Tuple[str, ...] = ()  # What `all` has left out.


@dataclass(frozen=True)
class PinResult:
    step: Optional[int]
    label: str
    pinned: bool
    changed: bool


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok", "warning" or "failed".
    detail: str
