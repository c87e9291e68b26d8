"""Finds a run's best checkpoint by its scores."""

from __future__ import annotations

import math

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.retention import choose_mode
from tfckpt_hooks.policy.units import count, some_of
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.inventory import RunView
from tfckpt_hooks.run.scores import describe_unknown_metric, read_scores
from tfckpt_hooks.runtime.threads import ThreadPool

NO_SCORES = "No checkpoint has a score yet. Record some with `tfckpt score`."


def find_best(view: RunView, pool: ThreadPool, metric: str | None, mode: str | None) -> Checkpoint:
    """Returns the best checkpoint. The last job's rule fills in, and the oldest wins a tie."""
    beat = view.reader.heartbeat()
    rules = beat.retention.rules if beat and beat.retention else None
    metric = metric or (rules.metric if rules else None)
    whole = [one for one in view.checkpoints if one.has_all_files]
    scores = read_scores(view.reader, pool, whole, metric)
    known = sorted({name for own in scores.values() for name in own})
    if not known:
        raise SettingError(NO_SCORES)
    if metric is None:
        raise SettingError(
            f"The run has no rule for its best checkpoint. Give --metric: {some_of(known, 30)}."
        )
    if metric not in known:
        raise SettingError(describe_unknown_metric(metric, scores))
    mode = mode or (rules.mode if rules and rules.metric == metric else None)
    sign = 1 if choose_mode(metric, mode) == "min" else -1
    values = {prefix: own.get(metric, math.nan) for prefix, own in scores.items()}
    scored = [one for one in whole if not math.isnan(values.get(one.prefix, math.nan))]
    if not scored:
        raise SettingError(f"Every score named {metric!r} is NaN. Give another --metric.")
    best = min(scored, key=lambda one: sign * values[one.prefix])
    among = f"{len(scored)} scored of {count(len(whole), 'checkpoint')}"
    logger.info("The best is %s: %s=%g (%s).", view.label(best), metric, values[best.prefix], among)
    return best
