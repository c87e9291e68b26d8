"""Makes an owner's changes to a run's final names, each in its safe order."""

from __future__ import annotations

import functools
import time
from typing import Callable, Collection, Iterable, Sequence

from tfckpt_hooks.errors import NotFound, PreconditionFailed, StoreError, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, split_prefix
from tfckpt_hooks.formats.state import State, UnscheduledSave, serialize_state
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, index_first
from tfckpt_hooks.run.diagnosis import Diagnosis, repair_command
from tfckpt_hooks.run.owner import Ownership
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import despite_races, new_id
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, generation_of


def take_over(
    reader: RunReader, connection: Connection, lost_id: Callable[[], str] = str
) -> RunWriter:
    """Becomes the owner, which stops any older job. `lost_id` stands in for a lost run id."""
    return RunWriter(Ownership(connection.store, connection.rng, lost_id), reader, connection)


class RunWriter:
    """Changes a run as its owner.

    `state` is what the state file says, or after recovery what it ought to say. It is the basis of
    every commit, so a state file that is garbled in mid-run loses nothing.
    """

    def __init__(self, ownership: Ownership, reader: RunReader, connection: Connection) -> None:
        self.state: State | None = None
        self.ownership = ownership
        self._reader = reader
        self._store, self._pool = connection.store, connection.pool
        self._rng, self._events = connection.rng, connection.events
        self._state_file = StoredState(None, None, None)
        self._pruned: set[str] = set()  # Since the state file was last written.

    @property
    def state_generation(self) -> int:
        """The state file's generation, as it was last read or written."""
        return generation_of(self._state_file.info)

    def load_state(self) -> StoredState:
        return self._remember(self._reader.read_state())

    def write_state(self, state: State) -> None:
        """Writes the state file, also over a change to it that does not overtake this job."""

        def look_and_swap() -> None:
            self.require_not_overtaken(state.latest)
            self.swap_state(state)

        try:
            self.swap_state(state)  # Its condition notices a change as well as a look.
        except (PreconditionFailed, NotFound):
            despite_races(look_and_swap)

    def swap_state(self, state: State) -> None:
        """Writes the state file, or raises PreconditionFailed if it has changed meanwhile."""
        known = self._state_file
        self.ownership.confirm()
        if known.info and known.state is None:
            self._store.copy(self._aside_folder("garbled") + names.STATE, known.info, ABSENT)
        state = state.without(self._pruned)
        body = Body.of_bytes(serialize_state(state))
        info = self._store.write(names.STATE, body, generation_of(known.info))
        self._remember(StoredState(info, state, None))
        self.state, self._pruned = state.landed_at(info.updated), set()

    def require_not_overtaken(self, prefix: str) -> None:
        """Raises if a writer that ignores ownership, such as stock TensorFlow, got to `prefix`."""
        if self.state_generation == generation_of(self._store.stat(names.STATE)):
            return
        current = self._reader.read_state()
        self.ownership.confirm()
        if current.state is None:
            logger.warning("The state file will be written anew, since %s.", current.problem)
        elif self._overtakes(prefix_of(current.state.latest), prefix):
            raise WriterConflictError(
                f"{self._store.url(names.STATE)} now names {current.state.latest}, which this job "
                "did not write. Stop the other job that saves to this model_dir, then restart."
            )
        elif self.state and current.state.latest == self.state.latest:
            # `tfckpt prune` takes a job that it has not heard from for dead.
            leaving = dict(current.state.retiring)
            for gone in set(self.state.paths[:-1]).difference(current.state.paths):
                if gone in leaving or not self._store.stat(f"{gone}.{names.INDEX}"):
                    self._pruned.add(gone)
        self._remember(current)

    def repair_state(
        self,
        diagnosis: Diagnosis,
        ordered: bool = False,
        unscheduled: Sequence[tuple[str, UnscheduledSave]] = (),
    ) -> None:
        """Points the state file at the checkpoint to go on from, and carries out any rollback.

        Raises PreconditionFailed if a late request has put the diagnosis out of date.
        """
        stored, newest, rolled_back = diagnosis.stored, diagnosis.newest, diagnosis.rolled_back
        if newest is None:
            self.state = None
            return
        state = diagnosis.sound_state(self._store.now())
        state = state._replace(unscheduled=tuple(dict([*state.unscheduled, *unscheduled]).items()))
        if rolled_back or not diagnosis.state_names_newest:
            self.fence(newest)
        if rolled_back:
            # Recorded first, so that a restart finishes the rollback instead of adopting those.
            self.swap_state(state._replace(discarding=tuple(one.prefix for one in rolled_back)))
            files = [info for checkpoint in rolled_back for info in checkpoint.files.values()]
            where = self.set_aside(files, f"rolled-back-to-{newest.step}")
            message = f"The run was rolled back to step {newest.step}. Later ones are in {where}."
            self._events.tell("set_aside", message, step=newest.step)
        elif not diagnosis.state_names_newest and not ordered:
            logger.warning(
                "THE STATE FILE %s DOES NOT NAME THE NEWEST WHOLE CHECKPOINT: %s. Going on from "
                "step %d. To choose another: %s",
                self._store.url(names.STATE),
                f"it names {stored.state.latest}" if stored.state else stored.problem,
                newest.step,
                repair_command(self._store.url(""), "N"),
            )
        old = stored.state
        sound = old and (old.latest, old.paths, old.discarding) == (state.latest, state.paths, ())
        # An old job's late write may name what is about to be set aside. Ours makes it miss.
        if sound and not (stored.has_byte_order_mark or rolled_back or diagnosis.damaged):
            self.state = state
        else:
            self.swap_state(state)

    def set_aside_damaged(self, diagnosis: Diagnosis, keep: Collection[str] = ()) -> None:
        """Moves damaged checkpoints away, since T5 takes any of their files for a checkpoint."""
        for damaged, problem in diagnosis.damaged:
            files = {} if damaged.prefix in keep else self._reader.files_of(damaged.prefix)
            if files:
                where = self.set_aside(files.values(), f"damaged-{max(0, damaged.step)}")
                label = damaged.prefix if damaged.step == names.NO_STEP else f"STEP {damaged.step}"
                message = f"{label} IS NOT WHOLE: {problem}. Its files are now in {where}."
                self._events.tell("set_aside", message, step=damaged.step)

    def fence(self, checkpoint: Checkpoint) -> None:
        """Gives its files new generations, so that an old job's late requests miss them."""
        self.ownership.confirm()
        files = checkpoint.files.values()
        self._pool.run_all(functools.partial(self.renew, info) for info in files)

    def renew(self, info: ObjectInfo) -> None:
        """Gives an object a new generation, unless the bucket protects it from deletion anyway."""
        try:
            if not info.held:
                self._store.copy(info.name, info, info.generation)
        except StoreError as error:
            if error.status not in (400, 403):
                raise

    def set_aside(self, files: Iterable[ObjectInfo], reason: str) -> str:
        """Moves files under `.tfckpt/`, and returns where."""
        folder = self._aside_folder(reason)
        self.ownership.confirm()
        for batch in index_first(list(files)):
            self._pool.run_all(functools.partial(self._move, info, folder) for info in batch)
        return self._store.url(folder)

    def _remember(self, state_file: StoredState) -> StoredState:
        self._state_file = state_file
        self.ownership.expects_state_file = state_file.info is not None
        return state_file

    def _move(self, info: ObjectInfo, folder: str) -> None:
        self._store.copy(folder + info.name, info, ABSENT, consume=True)
        if self._store.stat(info.name):
            self._store.delete(info.name, info.generation)

    def _overtakes(self, named: str, prefix: str) -> bool:
        """Tells whether another writer's `named` is at or past our `prefix`, in the same family."""
        (basename, step), (our_basename, our_step) = split_prefix(named), split_prefix(prefix)
        is_ours = self.state is not None and named == self.state.latest
        return basename == our_basename and step >= our_step and not is_ours

    def _aside_folder(self, reason: str) -> str:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._store.now()))
        return f"{names.ASIDE}{stamp}-{reason}-{new_id(self._rng)[:6]}/"
