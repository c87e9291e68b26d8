"""Says which phase, host and file a slow save is at, and when it has taken too long."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Sequence

from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import StallLimit
from tfckpt_hooks.training.snapshot.snapshot import Phase, Snapshot

if TYPE_CHECKING:
    from tfckpt_hooks.training.snapshot.plan import Segment


@dataclasses.dataclass(eq=False)
class StallDetector:
    _clock: Clock
    _deadline: float
    _segments: Sequence[Segment]
    _stage: Path
    _watched: tuple[Snapshot, StallLimit] | None = None

    def check(self, snapshot: Snapshot | None, silent_hosts: Callable[[], list[str]]) -> None:
        """Reports a slow save, and raises Stuck at the deadline. None ends the watch."""
        if snapshot is None:
            self._watched = None
            return
        if self._watched is None or self._watched[0] is not snapshot:
            limit = StallLimit(
                self._clock,
                self._deadline,
                lambda: self._describe(snapshot, silent_hosts()),
                lambda: snapshot.last_progress,
            )
            self._watched = snapshot, limit
        self._watched[1].check()

    def _describe(self, snapshot: Snapshot, silent_hosts: list[str]) -> str:
        where = f"step {snapshot.step} is in its {snapshot.phase.value} phase"
        # A silent host holds up every segment, so the list of unfinished ones would not show it.
        silent = [self._name(host) for host in silent_hosts]
        if silent:
            return f"{where}; no answer from {'; '.join(silent)}"
        if snapshot.phase is Phase.TAKING:
            return where
        return f"{where}, at {'; '.join(list(snapshot.unfinished)) or self._stage}"

    def _name(self, host: str) -> str:
        return (
            "; ".join(str(segment) for segment in self._segments if segment.host_name == host)
            or host
        )
