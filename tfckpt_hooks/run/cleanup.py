"""Deletes retired steps and our own abandoned parts. A failure here only warns."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, Collection, Iterable

from tfckpt_hooks.errors import RetriesExhausted, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import BEST, SaverRetention, reasons_to_keep
from tfckpt_hooks.run.checkpoint import parse_mark
from tfckpt_hooks.run.deletion import delete_checkpoints, find_deletable
from tfckpt_hooks.run.holds import HoldWatch
from tfckpt_hooks.run.keeping import facts_of
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import read_scores
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, Store, delete_all

_PARTS_LEFT = "Leftover parts are not deleted yet: %s. Will try again."
_AFTER_FAILURE = 60.0
_WATCH_SECONDS = 110.0  # A reader's request that an outage left hanging takes a minute to fail.
_BATCH = 32  # Steps between two looks at the pins.


class Cleaner:
    """Deletes retired checkpoints and spent parts, and gives up soon. Recovery pauses it."""

    def __init__(
        self,
        writer: RunWriter,
        connection: Connection,
        grace: float,
        pool: ThreadPool,
        retention: Callable[[], SaverRetention],
    ) -> None:
        self._retention = retention
        self._writer = writer
        self._store, self._patient_store = connection.brief_store, connection.store
        self._reader = RunReader(self._store)
        self._clock, self._events = connection.clock, connection.events
        self._holds = HoldWatch(self._reader, self._clock, _WATCH_SECONDS)
        self._grace = grace
        self._pool = pool
        self._not_before: dict[str, float] = {}
        self._resting_until = -math.inf
        self.deleted: set[str] = set()  # The next commit takes them off the ledger.

    def start_over(self) -> None:
        self.deleted, self._not_before = set(), {}

    def retire(self, waive_grace: bool = False) -> None:
        """Deletes every retired checkpoint that is due."""
        began, state = self._clock.monotonic(), self._writer.state
        if waive_grace and state:
            self._not_before = {prefix: began for prefix, _ in state.retiring}
            self._resting_until = -math.inf
        while self.retire_some(began):  # As of then, or held ones would come due again for ever.
            pass

    def retire_some(self, as_of: float | None = None) -> bool:
        """Deletes a batch, and returns whether it is worth calling again at once."""
        state, now = self._writer.state, as_of or self._clock.monotonic()
        if state is None or now < self._resting_until:
            return False
        retiring = dict(state.retiring)
        self.deleted = self.deleted & retiring.keys()
        self._schedule(retiring, now)
        due = [p for p, time in self._not_before.items() if time <= now and p not in self.deleted]
        due = due[:_BATCH]
        try:
            if due:
                self._retire(due, state)
        except StoreError as error:
            self._rest(due[0], error)
        return len(due) == _BATCH

    def collect(self, prefix: str, in_use: Callable[[], Collection[str]] = tuple) -> None:
        """Deletes what is under `prefix` but outside the folders that `in_use` then names."""
        try:
            self._collect(self._store, self._store.list(prefix), in_use)
            if prefix == names.PARTS:
                with contextlib.suppress(StoreError):
                    self._store.remove_empty_folders(prefix)
        except StoreError as error:
            logger.warning(_PARTS_LEFT, error)

    def fence_parts(self, in_use: Callable[[], Collection[str]]) -> None:
        """Deletes other jobs' parts, so that no late request can give them a final name.

        Unlike `collect`, this waits out an outage, and leaves the marks for recovery to read.
        """
        store = self._patient_store

        def fence() -> None:
            parts = (info for info in store.list(names.PARTS) if not parse_mark(info.name))
            self._collect(store, parts, in_use)

        try:
            despite_races(fence)
        except RetriesExhausted:
            raise
        except StoreError as error:
            logger.warning(_PARTS_LEFT, error)

    def _collect(
        self, store: Store, objects: Iterable[ObjectInfo], in_use: Callable[[], Collection[str]]
    ) -> None:
        found = list(objects)
        keep = tuple(in_use())  # After the listing, so that a save begun meanwhile is in it.
        garbage = [info for info in found if not info.name.startswith(keep)]
        if garbage:
            self._writer.ownership.confirm(store)
            delete_all(store, self._pool, garbage)

    def _schedule(self, retiring: dict[str, float], now: float) -> None:
        """Notes when each one's grace ends. The ledger's times are on the bucket's clock."""
        known = self._not_before
        has_grace = self._grace and retiring.keys() - known.keys()
        cutoff = self._store.now() - self._grace if has_grace else math.inf
        self._not_before = {p: known.get(p, now + since - cutoff) for p, since in retiring.items()}

    def _retire(self, prefixes: list[str], state: State) -> None:
        rest = self._less_the_best(prefixes, state)
        found = find_deletable(self._reader, self._pool, self._holds, rest, self._input_states)
        for prefix in set(prefixes).difference(found):
            self._not_before[prefix] = self._clock.monotonic() + _AFTER_FAILURE
        if found:
            self._writer.ownership.confirm(self._store)
        failed = delete_checkpoints(self._pool, found, self._delete)
        for prefix, error in failed.items():
            self._rest(prefix, error)
        self.deleted = self.deleted | (found.keys() - failed.keys())
        for step in (step_of(prefix) for prefix in found if found[prefix] and prefix not in failed):
            self._events.tell("retired", f"step {step} deleted, as no rule keeps it.", step=step)

    def _less_the_best(self, prefixes: list[str], state: State) -> list[str]:
        """Returns the prefixes, less those that were scored best after they were retired."""
        retention = self._retention()
        if not retention.metric:
            return prefixes
        whole = self._reader.whole(names.split_prefix(prefixes[0])[0])
        scores = read_scores(self._reader, self._pool, whole, retention.metric)
        reasons = reasons_to_keep(retention, facts_of(state, whole, (), scores, retention.metric))
        return [prefix for prefix in prefixes if BEST not in reasons.get(step_of(prefix), ())]

    def _input_states(self, step: int) -> list[str]:
        return [f"{basename}-{step}" for basename in self._retention().companions]

    def _delete(self, info: ObjectInfo) -> StoreError | None:
        try:
            if self._clock.monotonic() < self._resting_until:
                return StoreError("the bucket is failing")
            self._store.delete(info.name, info.generation)
        except StoreError as error:
            if isinstance(error, RetriesExhausted):
                self._resting_until = self._clock.monotonic() + _AFTER_FAILURE
            return error
        return None

    def _rest(self, prefix: str, error: StoreError) -> None:
        later = self._not_before[prefix] = self._clock.monotonic() + _AFTER_FAILURE
        if error.status != 403:  # A refusal for one step must not keep all the others.
            self._resting_until = later
        logger.warning("%s is not deleted yet: %s. Will try again.", prefix, error)
