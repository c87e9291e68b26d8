"""When to save by the clock, and when a spare snapshot is worth its pause."""

from __future__ import annotations

import collections
import math
import statistics

AUTO_SAVE_SECONDS = 600.0

_SHARE_FOR_SPARES, _SHARE_IN_AN_OUTAGE = 0.005, 0.1  # Of training's time.
_NEGLIGIBLE_PAUSE = 0.02
_OUTAGE_STAGING_SECONDS = 10.0


class SaveClock:
    """Says when a timed save is due. Any save starts it anew.

    It is early by what a commit takes, so that a machine that vanishes costs at most `every`.
    """

    def __init__(self, every: float | None) -> None:
        self._every = every
        self._asked: float | None = None

    def is_due(self, now: float, last_save: float, commit_seconds: float) -> bool:
        """Tells whether to save now. Ask at each step boundary."""
        step_seconds = now - max(last_save, self._asked or last_save)
        self._asked = now
        if self._every is None:
            return False
        lead = min(2 * (step_seconds + commit_seconds), self._every / 2)
        return now - last_save >= self._every - lead


class SpareBudget:
    """Says at which step boundaries to take a spare snapshot, from the pauses that they cause."""

    def __init__(self, is_on_tpu: bool) -> None:
        self._is_on_tpu = is_on_tpu
        self._pauses: collections.deque[float] = collections.deque(maxlen=5)
        self._round_trips: collections.deque[float] = collections.deque(maxlen=5)
        self._last = -math.inf

    def is_due(self, now: float, in_outage: bool) -> bool:
        # The first pause may hold a pass over the graph, and any may meet a busy machine.
        if len(self._pauses) < 2 or (in_outage and self._is_on_tpu):
            return True
        pause = min(self._pauses)
        is_negligible = pause <= max(_NEGLIGIBLE_PAUSE, 10 * statistics.median(self._round_trips))
        if is_negligible and (in_outage or self._is_on_tpu):
            return True
        return pause <= (now - self._last) * (
            _SHARE_IN_AN_OUTAGE if in_outage else _SHARE_FOR_SPARES
        )

    def note_pause(self, began: float, ended: float, round_trip: float = 0) -> None:
        """Notes a spare's pause. `round_trip` is what any run takes; a loop has about ten."""
        self._pauses.append(ended - began)
        self._round_trips.append(round_trip)
        self._last = ended


def is_due_in_an_outage(since_last_save: float, staging_seconds: float) -> bool:
    """Tells whether to stage the newest work again. Training may have to wait for that."""
    return since_last_save >= max(_OUTAGE_STAGING_SECONDS, staging_seconds / _SHARE_IN_AN_OUTAGE)
