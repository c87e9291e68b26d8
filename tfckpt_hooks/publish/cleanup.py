"""Deletes retired steps and our own abandoned parts. A failure here only warns."""

from __future__ import annotations

import functools
import math
from typing import Callable, Collection, Iterable

from tfckpt_hooks.formats import names
from tfckpt_hooks.log import logger
from tfckpt_hooks.publish.ownership import despite_races
from tfckpt_hooks.publish.run import Run, index_first, step_of
from tfckpt_hooks.publish.survey import list_files, list_pins
from tfckpt_hooks.storage.retrying import RetriesExhausted
from tfckpt_hooks.storage.store import ObjectInfo, Store, StoreError

_AFTER_FAILURE = 60.0


class Cleaner:
    """`store` should give up soon, so that a delete never holds up the next commit."""

    def __init__(self, run: Run, store: Store, grace: float) -> None:
        self._run = run
        self._store = store
        self._grace = grace
        self._not_before = -math.inf
        self.companion_basenames: Collection[str] = ()  # Their checkpoints go with their step.

    def retire(self, waive_grace: bool = False) -> None:
        state, now = self._run.state, self._run.clock.time()
        if state is None or (now < self._not_before and not waive_grace):
            return
        for prefix, since in state.retiring:
            if waive_grace or now >= since + self._grace:
                try:
                    self._retire(prefix)
                except StoreError as error:
                    self._not_before = now + _AFTER_FAILURE
                    logger.warning("%s is not deleted yet: %s. Will try again.", prefix, error)
                    if error.status != 403:  # A hold on one step must not keep all the others.
                        return

    def collect(self, prefix: str, in_use: Callable[[], Collection[str]] = tuple) -> None:
        """Deletes what is under `prefix` but outside the folders that `in_use` then names."""
        assert prefix in (names.PARTS, names.TEMP)
        try:
            self._collect(self._store, prefix, in_use)
        except StoreError as error:
            logger.warning("Leftover parts are not deleted yet: %s. Will try again.", error)

    def fence_parts(self, in_use: Callable[[], Collection[str]]) -> None:
        """Deletes other jobs' parts, so that no late request can give them a final name.

        Unlike `collect`, this waits out an outage.
        """
        try:
            despite_races(lambda: self._collect(self._run.store, names.PARTS, in_use))
        except RetriesExhausted:
            raise
        except StoreError as error:
            logger.warning("Leftover parts are not deleted yet: %s. Will try again.", error)

    def _collect(self, store: Store, prefix: str, in_use: Callable[[], Collection[str]]) -> None:
        found = list(store.list(prefix))
        keep = tuple(in_use())  # After the listing, so that a save begun meanwhile is in it.
        garbage = [info for info in found if not info.name.startswith(keep)]
        if garbage:
            self._run.ownership.confirm(store)
            self._delete(store, garbage)

    def _retire(self, prefix: str) -> None:
        companions = (f"{basename}-{step_of(prefix)}" for basename in self.companion_basenames)
        files = [i for own in (prefix, *companions) for i in list_files(self._store, own).values()]
        if step_of(prefix) in list_pins(self._store):
            self._not_before = self._run.clock.time() + _AFTER_FAILURE
            return
        self._run.ownership.confirm(self._store)
        for batch in index_first(files):
            self._delete(self._store, batch)
        # The next commit takes it off the ledger; until then, a second delete finds nothing.
        state = self._run.state
        assert state is not None
        self._run.state = state._replace(
            retiring=tuple(r for r in state.retiring if r[0] != prefix)
        )
        if files:
            message = f"step {step_of(prefix)} deleted, as keep_checkpoint_max asks."
            self._run.journal.tell("retired", message, step=step_of(prefix))

    def _delete(self, store: Store, objects: Iterable[ObjectInfo]) -> None:
        self._run.workers.run_all(
            functools.partial(store.delete, info.name, info.generation) for info in objects
        )
