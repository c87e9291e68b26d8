"""Which staged step to commit next."""

from __future__ import annotations

import math
from typing import Collection

_FAILURES_OF_AN_OUTAGE = 3


class CommitOrder:
    """Oldest first, but after an outage or in a hurry the newest, which saves the most work.

    Always sending the newest would never finish one while uploads are slower than saves. So a step
    jumps the queue only if nothing has arrived since it was staged, and requests are failing.
    """

    def __init__(self) -> None:
        self._failures = 0
        self._staged_since_progress = self._urgent_through = -math.inf

    def staged(self, step: int) -> None:
        self._staged_since_progress = max(self._staged_since_progress, step)
        self._judge()

    def failed(self) -> None:
        self._failures += 1
        self._judge()

    def progressed(self) -> None:
        self._failures, self._staged_since_progress = 0, -math.inf

    def next(self, queued: Collection[int], committed: int | None, hurried: bool) -> int:
        """Steps that were passed come last, and oldest first, as retention expects them."""
        ahead = [step for step in queued if committed is None or step > committed]
        urgent = [step for step in ahead if hurried or step <= self._urgent_through]
        return max(urgent) if urgent else min(ahead or queued)

    def _judge(self) -> None:
        if self._failures >= _FAILURES_OF_AN_OUTAGE:
            self._urgent_through = max(self._urgent_through, self._staged_since_progress)
