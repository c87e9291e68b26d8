"""Gathers the facts that retention goes by: the listed steps, the pins and the scores."""

from __future__ import annotations

from typing import Container, Iterable, Mapping

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.names import split_prefix, step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import MOST_UNSCORED, Facts, SaverRetention
from tfckpt_hooks.policy.units import count
from tfckpt_hooks.run import holds
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import Scores, describe_unknown_metric, read_scores
from tfckpt_hooks.runtime.threads import ThreadPool


def facts_of(
    state: State,
    whole: Iterable[Checkpoint],
    pinned: Container[str],
    scores: Mapping[str, Scores],
    metric: str | None,
) -> Facts:
    """Puts what is known of one family's checkpoints in terms of their steps."""
    prefixes, listed = {one.prefix for one in whole}, set(map(step_of, state.listed))
    return Facts(
        listed=listed,
        unlisted=set(map(step_of, prefixes)) - listed,
        retiring={step_of(prefix) for prefix, _ in state.retiring} - listed,
        pinned={step_of(prefix) for prefix in prefixes | state.listed if prefix in pinned},
        timed={step_of(prefix) for prefix, save in state.unscheduled if save.timed},
        scores={
            step_of(p): scores[p][metric]
            for p in prefixes
            if metric and metric in scores.get(p, ())
        },
    )


def gather_facts(
    reader: RunReader, pool: ThreadPool, state: State, retention: SaverRetention, warn: bool
) -> Facts:
    """Reads only what a job's rules need, since each request holds up a commit."""
    rules = retention.rules
    state = state if rules else state._replace(unscheduled=())
    has_timed = any(save.timed for _, save in state.unscheduled)
    if not (retention.max_to_keep or has_timed):
        return facts_of(state, (), (), {}, None)
    pins, metric = reader.pins(), retention.metric
    # First, since an evaluator records its score before it lets go.
    in_use = holds.in_use(reader) if metric and has_timed else ()
    needs_all = metric or (rules and rules.keep_every_steps)
    whole = reader.whole(split_prefix(state.latest)[0]) if needs_all else []
    scores = read_scores(reader, pool, whole, metric) if metric else {}
    unknown = metric and describe_unknown_metric(metric, scores)
    if unknown and warn:
        logger.warning("%s Check Retention.metric.", unknown)
    facts = facts_of(state, whole, pins, scores, metric)
    being_scored = facts.timed & set(map(step_of, in_use))
    return facts._replace(pinned=facts.pinned | being_scored)


def warn_if_scores_lag(retention: SaverRetention, facts: Facts, kept: list[int]) -> None:
    old = [step for step in kept if step and step not in facts.timed]
    waiting = [step for step in old[: -retention.max_to_keep] if step not in facts.scores]
    if retention.metric and len(waiting) >= MOST_UNSCORED // 2:
        logger.warning(
            "The evaluator is far behind, or dead: %s older than keep_checkpoint_max allows have "
            "no score %r, from step %d on. Beyond %d, the oldest are deleted.",
            *(count(len(waiting), "checkpoint"), retention.metric, waiting[0], MOST_UNSCORED),
        )
