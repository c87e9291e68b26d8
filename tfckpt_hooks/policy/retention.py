"""Decides which steps to keep, and why. It deletes nothing."""

from __future__ import annotations

import dataclasses
import math
from typing import AbstractSet, Iterable, Mapping, NamedTuple

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy import units

MOST_UNSCORED = 20
RECENT, TIMED, ROUND, BEST, UNSCORED = "recent", "timed", "round", "best", "unscored"


@dataclasses.dataclass(frozen=True, init=False)
class Retention:
    """Checkpoints to keep besides the last `keep_checkpoint_max`.

    Args:
        keep_every_steps: Keeps the first checkpoint at or after each multiple of this, for good.
        keep_best: Keeps so many with the best `metric`, and up to 20 that have no score yet.
        metric: The name of a score, such as "loss".
        mode: "min" or "max": which way is better. Only a metric named "loss" can do without.
    """

    keep_every_steps: int | None
    keep_best: int
    metric: str | None
    mode: str

    def __init__(
        self,
        keep_every_steps: int | None = None,
        keep_best: int = 0,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        if keep_every_steps is not None:
            keep_every_steps = units.parse_count(keep_every_steps, "Retention.keep_every_steps")
        keep_best = units.parse_count(keep_best, "Retention.keep_best", zero=True)
        if not (metric is None or (isinstance(metric, str) and metric)):
            raise SettingError(f"Retention.metric must be the name of a score, not {metric!r}.")
        if keep_best and metric is None:
            raise SettingError('keep_best needs a metric (--metric), such as "loss".')
        mode = choose_mode(metric, mode)
        vars(self).update(
            keep_every_steps=keep_every_steps, keep_best=keep_best, metric=metric, mode=mode
        )


def choose_mode(metric: str | None, mode: str | None) -> str:
    """Returns which way a metric is better. It never guesses, since that could delete the best."""
    if mode is None and metric and metric.rpartition("/")[2] != "loss":  # Estimator minimises it.
        raise SettingError(
            f"Say which way {metric!r} is better: --mode max for higher, or --mode min. For a job, "
            'set Retention.mode to "max" or "min".'
        )
    return units.parse_choice("min" if mode is None else mode, "Retention.mode", ("min", "max"))


class SaverRetention(NamedTuple):
    """A Saver's `max_to_keep` (0 keeps all), its `keep_checkpoint_every_n_hours`, and our rules."""

    max_to_keep: int = 0
    keep_every: float = 10_000 * 3600  # In seconds.
    rules: Retention | None = None  # While they are unknown, no timed save is singled out.
    companions: tuple[str, ...] = ()  # The basenames of checkpoints that go with their step.

    @property
    def metric(self) -> str | None:
        """The score that `keep_best` goes by, or None if that rule is off."""
        return self.rules.metric if self.rules and self.rules.keep_best else None


class Facts(NamedTuple):
    """What is known of one family's checkpoints, by step."""

    listed: AbstractSet[int]  # Only these count towards `max_to_keep`.
    unlisted: AbstractSet[int] = frozenset()  # The other whole ones. They can be round or best.
    retiring: AbstractSet[int] = frozenset()  # Those of the unlisted that can only be best.
    pinned: AbstractSet[int] = frozenset()
    timed: AbstractSet[int] = frozenset()
    scores: Mapping[int, float] = {}


class RetentionPlan(NamedTuple):
    listed: list[int]  # Stay in the state file.
    preserved: list[int]  # Leave the state file and stay in the bucket, as the n-hourly steps do.
    retired: list[int]  # Leave the state file, to be deleted after the grace time.
    last_preserved: float


def reasons_to_keep(retention: SaverRetention, facts: Facts) -> dict[int, list[str]]:
    """Returns the rules that keep each step. A pinned one needs none."""
    rules, listed = retention.rules, sorted(facts.listed)
    reasons: dict[int, list[str]] = {step: [] for step in sorted(facts.listed | facts.unlisted)}

    def keep(reason: str, chosen: Iterable[int]) -> None:
        for step in chosen:
            reasons[step].append(reason)

    regular = [step for step in listed if step not in facts.pinned and step not in facts.timed]
    keep(RECENT, regular[-max(0, retention.max_to_keep) :])
    keep(TIMED, facts.timed & set(listed[-1:]))
    if rules and rules.keep_every_steps:
        staying = sorted(reasons.keys() - facts.retiring, reverse=True)
        firsts = {step // rules.keep_every_steps: step for step in staying}
        keep(ROUND, [step for multiple, step in firsts.items() if multiple or step == 0])
    if rules and rules.keep_best:
        sign = 1 if rules.mode == "min" else -1
        scored = [step for step in reasons if not math.isnan(facts.scores.get(step, math.nan))]
        keep(BEST, sorted(scored, key=lambda step: sign * facts.scores[step])[: rules.keep_best])
        unscored = [step for step in regular if step and step not in facts.scores]  # T5 skips 0.
        beyond = set([step for step in unscored if not reasons[step]][:-MOST_UNSCORED])
        keep(UNSCORED, [step for step in unscored if step not in beyond])
    return reasons


def apply_retention(
    retention: SaverRetention,
    facts: Facts,
    saved_at: Iterable[tuple[int, float]],
    last_preserved: float,
) -> RetentionPlan:
    """Sorts the listed steps, given oldest first with their times, into what stays and goes."""
    newest = max(facts.listed, default=0)
    earlier = {step for step in facts.unlisted if step < newest}
    reasons = reasons_to_keep(retention, facts._replace(unlisted=earlier))
    listed, preserved = [], []
    retired: list[int] = []
    for step, time in saved_at:
        overdue = time - last_preserved
        if step in facts.pinned or {RECENT, TIMED}.intersection(reasons[step]):
            listed.append(step)
        elif overdue >= retention.keep_every and step not in facts.timed:
            preserved.append(step)
            # Stay on the grid, but skip missed turns: a week's pause must not preserve a burst.
            last_preserved = time - (overdue % retention.keep_every if retention.keep_every else 0)
        elif ROUND in reasons[step]:
            preserved.append(step)
        else:
            (listed if reasons[step] else retired).append(step)
    return RetentionPlan(listed, preserved, retired, last_preserved)
