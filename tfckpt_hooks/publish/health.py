"""Whether a job's saves are moving, and the first failure that stopped them."""

from __future__ import annotations

import dataclasses
import math
from typing import Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import EventLog
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.runtime.waiting import Stuck


@dataclasses.dataclass(eq=False)
class Health:
    """A failure in the background is kept here, for the training thread to raise."""

    _clock: Clock
    _events: EventLog
    _deadline: float
    _last_upload: Callable[[], float]
    _describe_hang: Callable[[], str]

    def __post_init__(self) -> None:
        self.failure: CheckpointError | None = None
        self.can_stage = True  # After a failure too, if that was the bucket's.
        self.last_commit = -math.inf
        self.committing_since = math.inf
        # A failing request gives up at the deadline by itself, and can say more about why.
        self.hang_limit = self._deadline + min(self._deadline, 60)

    def last_progress(self) -> float:
        return max(self.last_commit, self._last_upload())

    def check(self) -> None:
        idle = self._clock.monotonic() - max(self.committing_since, self.last_progress())
        if idle >= self.hang_limit and not self.failure:
            gave_up = f"Gave up after {format_seconds(idle)} without progress."
            self.fail(Stuck(f"{gave_up} {self._describe_hang()}"), can_stage=True)
        if self.failure:
            raise self.failure

    def fail(self, error: BaseException, can_stage: bool = False) -> None:
        if not isinstance(error, CheckpointError):
            cause, error = error, CheckpointError(f"The checkpoint writer failed: {error!r}")
            error.__cause__ = cause
        if isinstance(error, Cancelled) or isinstance(error.__cause__, Cancelled):
            return
        self.can_stage &= can_stage
        if self.failure is None:
            self.failure = error
            self._events.tell("failed", str(error))
            self._clock.wake()
