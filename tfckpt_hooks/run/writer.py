"""The changes that an owner makes to a run's final names, each in its safe order."""

from __future__ import annotations

import functools
import random
import time
from typing import Callable, Iterable, Sequence

from tfckpt_hooks.errors import WriterConflictError
from tfckpt_hooks.events import EventLog, logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, split_prefix
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, read_state
from tfckpt_hooks.run.ownership import Ownership, despite_races, new_id
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.store import (
    ABSENT,
    Body,
    NotFound,
    ObjectInfo,
    PreconditionFailed,
    Store,
    StoreError,
    generation_of,
)


class RunWriter:
    """A `model_dir`, as its owner sees it.

    `state` is what the state file says, or after recovery what it ought to say. It is the basis
    of every commit, so a state file that is garbled in mid-run loses nothing.
    """

    def __init__(
        self, store: Store, clock: Clock, rng: random.Random, workers: ThreadPool, journal: EventLog
    ) -> None:
        self.store = store
        self.clock = clock
        self.rng = rng
        self.workers = workers
        self.journal = journal
        self.ownership = Ownership(store, rng, self._was_wiped)
        self.state: State | None = None
        self._state_file = StoredState(None, None, None)

    @property
    def state_file(self) -> StoredState:
        """As it was last read or written."""
        return self._state_file

    def load_state(self) -> StoredState:
        self._state_file = read_state(self.store)
        return self._state_file

    def write_state(self, state: State, landed: Callable[[], State] | None = None) -> None:
        """`landed` gives what to remember in its place, once the write is through."""

        def look_and_swap() -> None:
            self.require_not_overtaken(state.latest)
            self.swap_state(state, landed)

        try:
            self.swap_state(state, landed)  # Its condition notices a change as well as a look.
        except (PreconditionFailed, NotFound):
            despite_races(look_and_swap)

    def swap_state(self, state: State, landed: Callable[[], State] | None = None) -> None:
        """Raises PreconditionFailed if the state file has changed since it was last read."""
        known = self._state_file
        self.ownership.confirm()
        if known.info and known.state is None:
            self.store.copy(self._aside_folder("garbled") + names.STATE, known.info, ABSENT)
        body = Body.of_bytes(serialize_state(state))
        info = self.store.write(names.STATE, body, generation_of(known.info))
        self._state_file = StoredState(info, state, None)
        self.state = landed() if landed else state

    def require_not_overtaken(self, prefix: str) -> StoredState:
        """Raises if a writer that ignores ownership, such as stock TensorFlow, got to `prefix`."""
        known = self._state_file
        if generation_of(self.store.stat(names.STATE)) == generation_of(known.info):
            return known
        current = read_state(self.store)
        self.ownership.confirm()
        if current.state is None:
            logger.warning("The state file will be written anew, since %s.", current.problem)
        elif self._overtakes(prefix_of(current.state.latest), prefix):
            raise WriterConflictError(
                f"{self.store.url(names.STATE)} now names {current.state.latest}, which this job "
                "did not write. Stop the other job that saves to this model_dir, then restart."
            )
        self._state_file = current
        return current

    def fence(self, step: Checkpoint) -> None:
        """Gives a step's files new generations, so that an old job's late requests miss them."""
        self.ownership.confirm()
        self.workers.run_all(functools.partial(self.renew, info) for info in step.files.values())

    def renew(self, info: ObjectInfo) -> None:
        """An object that may not be replaced may not be deleted either, so it needs no fence."""
        try:
            if not info.held:
                self.store.copy(info.name, info, info.generation)
        except StoreError as error:
            if error.status not in (400, 403):
                raise

    def set_aside(self, files: Iterable[ObjectInfo], reason: str) -> str:
        """Moves files under `.tfckpt/`, and returns where. Without its index a step is inert."""
        folder = self._aside_folder(reason)
        self.ownership.confirm()
        for batch in index_first(list(files)):
            self.workers.run_all(functools.partial(self._move, info, folder) for info in batch)
        return self.store.url(folder)

    def _move(self, info: ObjectInfo, folder: str) -> None:
        self.store.copy(folder + info.name, info, ABSENT, consume=True)
        if self.store.stat(info.name):
            self.store.delete(info.name, info.generation)

    def _overtakes(self, named: str, prefix: str) -> bool:
        """A checkpoint of another name does not: with stock too, the last save is the latest."""
        (basename, step), (our_basename, our_step) = split_prefix(named), split_prefix(prefix)
        is_ours = self.state is not None and named == self.state.latest
        return basename == our_basename and step >= our_step and not is_ours

    def _was_wiped(self) -> bool:
        return self._state_file.info is not None and self.store.stat(names.STATE) is None

    def _aside_folder(self, reason: str) -> str:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self.clock.time()))
        return f"{names.ASIDE}{stamp}-{reason}-{new_id(self.rng)[:6]}/"


def index_first(files: Sequence[ObjectInfo]) -> list[list[ObjectInfo]]:
    """Two batches for removal: TensorFlow takes a step with an index for a whole one."""
    indexes = [info for info in files if info.name.endswith(f".{names.INDEX}")]
    return [indexes, [info for info in files if info not in indexes]]
