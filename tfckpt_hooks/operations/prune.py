"""Deletes the checkpoints that no rule keeps. It takes nothing over, so it stops no job."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Collection

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.operations import listing
from tfckpt_hooks.operations.best import NO_SCORES
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import OnProgress, PrunePlan
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.policy.retention import Retention, SaverRetention
from tfckpt_hooks.policy.units import parse_count
from tfckpt_hooks.run import holds
from tfckpt_hooks.run.deletion import delete_checkpoints, find_deletable
from tfckpt_hooks.run.diagnosis import repair_command
from tfckpt_hooks.run.inventory import RunView, take_inventory
from tfckpt_hooks.run.reader import RunReader, reader_of
from tfckpt_hooks.run.scores import describe_unknown_metric
from tfckpt_hooks.run.small_objects import despite_races, update
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import Body, ObjectInfo, generation_of

_WATCH_SECONDS = 3 * holds.RETRY_SECONDS


def _choose_rules(
    reader: RunReader, keep_last: int | None, given: dict[str, Any]
) -> SaverRetention:
    """Completes the given rules with the last job's."""
    beat, given = reader.heartbeat(), {k: v for k, v in given.items() if v is not None}
    known = (beat and beat.retention) or SaverRetention()
    none = {"keep_every_steps": None, "keep_best": 0, "metric": None, "mode": "min"}
    inherited = dataclasses.asdict(known.rules) if known.rules else none
    if given.get("metric", inherited["metric"]) != inherited["metric"]:
        inherited["mode"] = None
    try:
        rules = Retention(**{**inherited, **given})
    except SettingError as error:  # Gin adds a line about itself.
        raise SettingError(str(error).splitlines()[0]) from None
    if "metric" in given and not rules.keep_best:
        raise SettingError("A metric keeps nothing by itself. Add keep_best (--keep-best).")
    if keep_last is None and not (
        known.max_to_keep or given.keys() & {"keep_best", "keep_every_steps"}
    ):
        raise SettingError("Say what to keep: --keep-last, --keep-every-steps or --keep-best.")
    last = (known.max_to_keep or 1) if keep_last is None else parse_count(keep_last, "keep_last")
    return SaverRetention(last, rules=rules)


class Prune:
    """Deletes the checkpoints that no rule keeps, after moving them to the ledger as a job does.

    So after a kill the state file lists only whole checkpoints, and a second run knows the rest.
    """

    def __init__(
        self, connection: Connection, stage: Stage | None, keep_last: int | None, **rules: Any
    ) -> None:
        self._connection, self._store, self._clock = connection, connection.store, connection.clock
        self._reader, self._guard = reader_of(connection), JobGuard(connection, stage)
        self._retention = _choose_rules(self._reader, keep_last, rules)

    def plan(self) -> PrunePlan:
        return despite_races(self._plan)[1]

    def _plan(self, among: Collection[str] | None = None) -> tuple[RunView, PrunePlan]:
        connection, reader = self._connection, self._reader
        view = take_inventory(reader, connection.location).require_run()
        latest = view.latest()
        if latest.problem or view.state is None:
            raise CheckpointError(
                f"{latest.problem or 'There is no state file.'} Nothing is pruned until the latest "
                f"checkpoint is known and whole: {repair_command(str(connection.location))}"
            )
        found = listing.describe(view, connection.pool, latest, self._retention)
        metric, scores = self._retention.metric, {one.name: one.scores for one in found}
        if metric and not any(metric in own for own in scores.values()):
            raise SettingError(describe_unknown_metric(metric, scores) or NO_SCORES)
        deletable = {
            one.prefix
            for one in view.steps
            if (one.has_all_files or one.prefix in view.retiring)
            and not any(info.held for info in one.files.values())
            and (among is None or one.prefix in among)
        }
        doomed = tuple(one for one in found if one.name in deletable and not one.kept_for)
        names_doomed = {one.name for one in doomed}
        return view, PrunePlan(
            doomed=doomed,
            kept=tuple(one for one in found if one.name not in names_doomed),
            size=sum(one.size for one in doomed),
            obstacle=self._find_obstacle(view) if doomed else None,
            applied=False,
            keep_last=self._retention.max_to_keep,
            rules=self._retention.rules or Retention(),
            _apply=functools.partial(self._apply, names_doomed),
        )

    def _find_obstacle(self, view: RunView) -> str | None:
        live = self._guard.describe_live_job()
        if live:
            return (
                f"{live} It keeps the list of its checkpoints, so give that job a Retention, or "
                "prune once it has ended."
            )
        # A new state file would read as an order to give that commit up.
        generation = generation_of(view.stored.info)
        if any(mark.state_generation == generation for mark in self._reader.marks()):
            return "A commit was cut short here. Start the job again, or `tfckpt push` its stage."
        return None

    def _apply(self, among: Collection[str], progress: OnProgress) -> PrunePlan:
        view, plan = despite_races(lambda: self._unlist(among))
        if not plan.doomed:
            return plan
        store, pool, clock = self._store, self._connection.pool, self._clock
        found = self._find_deletable(view, [one.name for one in plan.doomed])
        doomed = tuple(one for one in plan.doomed if one.name in found)
        sizes = [info.size for objects in found.values() for info in objects]

        def delete(info: ObjectInfo) -> None:
            store.delete(info.name, info.generation)
            deleting.advance()

        def without_entries(_: object) -> bytes | None:
            state, gone = self._reader.read_state().state, {one.name for one in plan.doomed}
            return serialize_state(_without_entries(state, gone)) if state else None

        with reporting(clock, progress, "Deleting", len(sizes), "object") as deleting:
            delete_checkpoints(pool, found, delete)
        update(store, names.STATE, without_entries)
        kept = (*plan.kept, *(one for one in plan.doomed if one.name not in found))
        return dataclasses.replace(plan, doomed=doomed, kept=kept, size=sum(sizes), applied=True)

    def _unlist(self, among: Collection[str]) -> tuple[RunView, PrunePlan]:
        view, plan = self._plan(among)
        if plan.obstacle:
            raise CheckpointError(f"{plan.obstacle} Nothing was changed.")
        doomed, now = {one.name for one in plan.doomed}, self._store.now()
        if doomed and view.state:
            spared = {one.name for one in plan.kept if one.kept_for}
            earlier = _without_entries(view.state, doomed | spared).retiring
            retiring = (*earlier, *((prefix, now) for prefix in sorted(doomed)))
            data = serialize_state(view.state.without(doomed)._replace(retiring=retiring))
            self._store.write(names.STATE, Body.of_bytes(data), generation_of(view.stored.info))
        return view, plan

    def _find_deletable(self, view: RunView, prefixes: list[str]) -> dict[str, list[ObjectInfo]]:
        """Finds their objects, less the newest input states, from which stock resumes."""
        newest = {one.basename: one for one in view.input_states}.values()
        older = [one for one in view.input_states if one not in newest]
        watch = holds.HoldWatch(self._reader, self._clock, _WATCH_SECONDS)
        watch.look()
        if watch.in_doubt.intersection(prefixes):
            logger.info("Waiting a moment, to see whether the readers of old holds are alive.")
            self._clock.sleep(_WATCH_SECONDS)

        def input_states(step: int) -> list[str]:
            return [one.prefix for one in older if one.step == step]

        return find_deletable(self._reader, self._connection.pool, watch, prefixes, input_states)


def _without_entries(state: State, prefixes: Collection[str]) -> State:
    return state._replace(retiring=tuple(e for e in state.retiring if e[0] not in prefixes))
