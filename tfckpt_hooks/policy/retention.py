"""Which steps to keep. This decides, and deletes nothing."""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence


class Retention(NamedTuple):
    """A Saver's `max_to_keep` (0 keeps all) and `keep_checkpoint_every_n_hours`, in seconds."""

    max_to_keep: int = 0
    keep_every: float = 10_000 * 3600


class Verdict(NamedTuple):
    listed: list[int]  # Stay in the state file.
    preserved: list[int]  # Leave the state file and stay in the bucket, as the n-hourly steps do.
    retired: list[int]  # Leave the state file, to be deleted after the grace time.
    last_preserved: float


def apply_retention(
    retention: Retention,
    saved_at: Sequence[tuple[int, float]],
    pinned: Collection[int],
    last_preserved: float,
) -> Verdict:
    """Sorts the (step, time) pairs, oldest first, into what stays and what goes."""
    counted = [(step, time) for step, time in saved_at if step not in pinned]
    surplus = counted[: -retention.max_to_keep] if retention.max_to_keep > 0 else []
    preserved, retired = [], []
    for step, time in surplus:
        overdue = time - last_preserved
        if overdue >= retention.keep_every:
            preserved.append(step)
            # Stay on the grid, but skip missed turns: a week's pause must not preserve a burst.
            last_preserved = time - (overdue % retention.keep_every if retention.keep_every else 0)
        else:
            retired.append(step)
    leaving = {step for step, _ in surplus}
    listed = [step for step, _ in saved_at if step not in leaving]
    return Verdict(listed, preserved, retired, last_preserved)
