"""Gathers what retention goes by at a commit: the listed steps, the pins and the scores."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.manifest import SaveAttempt
from tfckpt_hooks.formats.names import split_prefix, step_of
from tfckpt_hooks.formats.state import Extra, State
from tfckpt_hooks.policy.retention import MOST_UNSCORED, SaverRetention, Verdict, apply_retention
from tfckpt_hooks.policy.units import count
from tfckpt_hooks.run import holds
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import describe_unknown_metric, read_scores, values_of
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool

_MAX_LISTED = 50_000  # Keeps the state file well inside its size limit.
_CLOCK_PRECISION = 2.0
_FAR_BEHIND = MOST_UNSCORED // 2


class Sorting(NamedTuple):
    listed: list[tuple[str, float]]  # Prefixes and times, before the verdict.
    extras: list[tuple[str, Extra]]
    verdict: Verdict


class Retainer:
    def __init__(self, reader: RunReader, pool: ThreadPool, clock: Clock) -> None:
        self._clock = clock
        self._reader = reader
        self._pool = pool

    def sort_out(
        self,
        state: State,
        saves: Sequence[SaveAttempt],
        retention: SaverRetention,
        warn: bool = False,
    ) -> Sorting:
        """What becomes of the listed steps once `saves` are among them."""
        skew = self._skew()
        added = [(save.prefix, save.time + skew) for save in saves]
        every = [*zip(state.paths, state.timestamps), *added]
        listed = sorted(every, key=lambda item: step_of(item[0]))[-_MAX_LISTED:]
        extras = [*state.extras, *((save.prefix, save.extra) for save in saves if save.extra)]
        timed = {step_of(prefix) for prefix, extra in extras if extra.timed and retention.rules}
        may_delete = bool(retention.max_to_keep or timed)
        pins = self._reader.pins() if may_delete else ()
        metric = retention.metric if may_delete else None
        # First, since an evaluator records its score before it lets go.
        in_use = holds.in_use(self._reader) if metric and timed else ()
        needs_all = metric or (may_delete and retention.rules and retention.rules.keep_every_steps)
        whole = self._reader.whole(split_prefix(saves[0].prefix)[0]) if needs_all else []
        values = self._values(whole, metric, warn) if metric else {}
        retiring = dict(state.retiring)
        being_scored = timed.intersection(map(step_of, in_use))
        verdict = apply_retention(
            retention,
            [(step_of(prefix), time) for prefix, time in listed],
            {step_of(prefix) for prefix, _ in listed if prefix in pins} | being_scored,
            added[0][1] if state.last_preserved is None else state.last_preserved,
            timed,
            values,
            {one.step for one in whole if one.prefix not in retiring},
        )
        if metric and retention.max_to_keep and warn:
            old = [step for step in verdict.listed if step and step not in timed]
            waiting = [step for step in old[: -retention.max_to_keep] if step not in values]
            if len(waiting) >= _FAR_BEHIND:
                logger.warning(
                    "The evaluator is far behind, or dead: %s older than keep_checkpoint_max "
                    "allows have no score %r, from step %d on. Beyond %d, the oldest are deleted.",
                    *(count(len(waiting), "checkpoint"), metric, waiting[0], MOST_UNSCORED),
                )
        return Sorting(listed, extras, verdict)

    def _skew(self) -> float:
        """Returns what puts this machine's times on the bucket's clock, as stored times are."""
        skew = self._reader.now() - self._clock.time()
        return skew if abs(skew) > _CLOCK_PRECISION else 0.0

    def _values(self, whole: list[Checkpoint], metric: str, warn: bool) -> dict[int, float]:
        scores = read_scores(self._reader, self._pool, whole, metric)
        unknown = describe_unknown_metric(metric, scores)
        if unknown and warn:
            logger.warning("%s Check Retention.metric.", unknown)
        return values_of(metric, scores)
