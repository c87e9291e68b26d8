"""Finds the one change that would have saved a run the most time."""

from __future__ import annotations

import statistics
from typing import Sequence

from tfckpt_hooks.policy.goodput import Accounts, JobLog
from tfckpt_hooks.policy.units import format_seconds

_LEAST_SHARE, _LEAST_SECONDS = 0.01, 5.0  # A smaller gain is not worth a change.


def best_change(accounts: Accounts, jobs: Sequence[JobLog]) -> tuple[float, str] | None:
    """Returns how many seconds it would have saved at most, and what to do."""
    lost, avoidable = accounts.lost, accounts.avoidable
    unsaved, pauses = avoidable["unsaved"], avoidable["pauses"]
    times = [[time for time, _ in job.commits] for job in jobs]
    between = [later - earlier for one in times for earlier, later in zip(one, one[1:])]
    # Jobs that died before their second commit show only that the interval is longer than they.
    interval = statistics.median(between) if between else unsaved / max(1, len(jobs) - 1)
    changes = [
        (
            avoidable["waiting"],
            "Start the job again as soon as it ends, as `tfckpt run DIR -- COMMAND` does.",
        ),
        (lost["hung"], "End a hang sooner, with `tfckpt run DIR --hang-timeout TIME -- COMMAND`."),
        (
            lost["outage"],
            "Keep the training data and the checkpoints in a dual-region bucket, or the data on "
            "the machine's own disk, so that training goes on through an outage.",
        ),
        (
            unsaved / 2 - pauses,
            f'Save twice as often: set save_every="{format_seconds(max(1, interval / 2))}".',
        ),
        (
            pauses / 2 - unsaved if between else 0.0,
            "Save half as often: raise save_checkpoints_steps and save_every, to save about every "
            f"{format_seconds(2 * interval)}.",
        ),
        (
            avoidable["calls"] / 2,
            "Train twice as many steps in each train() call, since each builds and restores anew.",
        ),
    ]
    seconds, change = max(changes)
    is_worth_it = seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * accounts.wall)
    return (seconds, change) if is_worth_it else None
