"""Which steps to keep, and why. This decides, and deletes nothing."""

from __future__ import annotations

import dataclasses
import math
from typing import Collection, Mapping, NamedTuple, Sequence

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
        mode: "min" or "max": which way is better.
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
        mode: str = "min",
    ) -> None:
        if keep_every_steps is not None:
            keep_every_steps = units.parse_count(keep_every_steps, "Retention.keep_every_steps")
        keep_best = units.parse_count(keep_best, "Retention.keep_best", zero=True)
        if not (metric is None or (isinstance(metric, str) and metric)):
            raise SettingError(f"Retention.metric must be the name of a score, not {metric!r}.")
        if keep_best and metric is None:
            raise SettingError('keep_best needs a metric (--metric), such as "loss".')
        mode = units.parse_choice(mode, "Retention.mode", ("min", "max"))
        vars(self).update(
            keep_every_steps=keep_every_steps, keep_best=keep_best, metric=metric, mode=mode
        )


class SaverRetention(NamedTuple):
    """A Saver's `max_to_keep` (0 keeps all), its `keep_checkpoint_every_n_hours`, and our rules."""

    max_to_keep: int = 0
    keep_every: float = 10_000 * 3600  # In seconds.
    rules: Retention | None = None  # While they are unknown, no timed save is singled out.

    @property
    def metric(self) -> str | None:
        """If it decides anything."""
        return self.rules.metric if self.rules and self.rules.keep_best else None


class Verdict(NamedTuple):
    listed: list[int]  # Stay in the state file.
    preserved: list[int]  # Leave the state file and stay in the bucket, as the n-hourly steps do.
    retired: list[int]  # Leave the state file, to be deleted after the grace time.
    last_preserved: float


def reasons_to_keep(
    retention: SaverRetention,
    steps: Sequence[int],
    pinned: Collection[int] = (),
    timed: Collection[int] = (),
    scores: Mapping[int, float] | None = None,
    leaving: Collection[int] = (),
) -> dict[int, list[str]]:
    """Returns the rules that keep each of `steps`, which are oldest first. A pin needs none.

    Those `leaving` are about to be deleted, unless they are among the best.
    """
    rules = retention.rules
    reasons: dict[int, list[str]] = {step: [] for step in steps}

    def keep(reason: str, chosen: Sequence[int]) -> None:
        for step in chosen:
            reasons[step].append(reason)

    regular = [step for step in steps if step not in pinned and step not in timed]
    keep(RECENT, regular[-max(0, retention.max_to_keep) :])
    keep(TIMED, [step for step in steps[-1:] if step in timed])
    if rules and rules.keep_every_steps:
        keep(ROUND, _round_steps(rules.keep_every_steps, [s for s in steps if s not in leaving]))
    if rules and rules.keep_best:
        known = scores or {}
        keep(BEST, best_steps(rules, {step: known[step] for step in steps if step in known}))
        unscored = [step for step in regular if step and step not in known]  # T5 skips step 0.
        beyond = set([step for step in unscored if not reasons[step]][:-MOST_UNSCORED])
        keep(UNSCORED, [step for step in unscored if step not in beyond])
    return reasons


def _round_steps(every: int, steps: Sequence[int]) -> list[int]:
    """Returns the first step at or after each multiple of `every`, and step 0."""
    firsts = {step // every: step for step in reversed(steps)}
    return [step for multiple, step in firsts.items() if multiple or step == 0]


def best_steps(rules: Retention, scores: Mapping[int, float]) -> list[int]:
    sign = 1 if rules.mode == "min" else -1
    ranked = sorted((sign * value, step) for step, value in scores.items() if not math.isnan(value))
    return [step for _, step in ranked[: rules.keep_best]]


def apply_retention(
    retention: SaverRetention,
    saved_at: Sequence[tuple[int, float]],
    pinned: Collection[int],
    last_preserved: float,
    timed: Collection[int] = (),
    scores: Mapping[int, float] | None = None,
    unlisted: Collection[int] = (),
) -> Verdict:
    """Sorts the (step, time) pairs, oldest first, into what stays and what goes.

    The `unlisted` steps were preserved earlier, and may be the round ones. Any with `scores`
    compete for best too.
    """
    own = {step for step, _ in saved_at}
    newest = max(own, default=0)
    steps = sorted(step for step in own.union(scores or (), unlisted) if step <= newest)
    uncounted = set(steps) - own
    leaving = uncounted.difference(unlisted)
    reasons = reasons_to_keep(retention, steps, uncounted.union(pinned), timed, scores, leaving)
    listed, preserved = [], []
    retired: list[int] = []
    for step, time in saved_at:
        overdue = time - last_preserved
        if step in pinned or {RECENT, TIMED}.intersection(reasons[step]):
            listed.append(step)
        elif overdue >= retention.keep_every and step not in timed:
            preserved.append(step)
            # Stay on the grid, but skip missed turns: a week's pause must not preserve a burst.
            last_preserved = time - (overdue % retention.keep_every if retention.keep_every else 0)
        elif ROUND in reasons[step]:
            preserved.append(step)
        else:
            (listed if reasons[step] else retired).append(step)
    return Verdict(listed, preserved, retired, last_preserved)
