"""Brings a run and its stage to agree, before each session and for a `push`."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.formats.names import prefix_of
from tfckpt_hooks.publish import leftovers
from tfckpt_hooks.publish.publisher import CheckpointLost, Publisher
from tfckpt_hooks.run.checkpoint import StoredState
from tfckpt_hooks.run.diagnosis import (
    Diagnosis,
    diagnose,
    repair_command,
    require_a_start,
    require_movable,
    require_no_guess,
)
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import NO_OBJECTS_GENERATION


class Recovery(NamedTuple):
    """Where a recovery has left the run."""

    path: str | None = None  # Where training goes on from; None to start afresh.
    step: int | None = None  # None if `path` is not one of the run's own steps.
    committed: Sequence[str] = ()  # The prefixes that were finished on the way.
    problems: Sequence[str] = ()  # What was staged, and is lost or set aside.
    last_regular: int | None = None  # If that step was saved out of turn.


class RecoveryPreview(NamedTuple):
    """What a recovery would find, as seen before the takeover."""

    has_staged_steps: bool
    needs_mending: bool  # For TensorFlow to find the right checkpoint, or to empty the stage.


@dataclasses.dataclass(eq=False)
class Recoverer:
    """Mends the state file, and has the publisher commit what a dead job had staged."""

    _connection: Connection
    _reader: RunReader
    _stage: Stage
    _publisher: Publisher

    def __post_init__(self) -> None:
        self.basename = names.DEFAULT_BASENAME
        self._store, self._events = self._connection.store, self._connection.events
        self._finished: list[str] = []
        self._problems: list[str] = []

    def look(self, basename: str | None, with_stage: bool) -> RecoveryPreview:
        """Finds where training would go on from, or refuses. It disturbs no running job."""
        reader, stage, folder = self._reader, self._stage, self._store.url("")
        self._store.list_page(names.OWNER, True, None)
        # Permission is judged before existence, so nothing has to be made just to delete it.
        self._store.delete(f"{names.TEMP}probe", if_generation=NO_OBJECTS_GENERATION)
        diagnosis = despite_races(lambda: self._diagnose(reader.read_state(), basename))
        has_steps = has_leftovers = False
        if with_stage and stage.steps.is_dir():
            run_id = leftovers.run_id_of(reader, stage)
            plan = leftovers.plan(reader, stage, diagnosis, run_id, read=False)
            has_steps = bool(plan.waiting) and not diagnosis.rolled_back
            left = stage.step_folders() or any(stage.side.glob("*"))
            has_leftovers = bool(left) and not plan.disagreement
        require_a_start(diagnosis, folder, has_steps)
        require_movable(diagnosis, folder)
        if not (diagnosis.stored.info or stage.run_id() or reader.stat(names.OWNER)):
            require_no_guess(diagnosis, folder)
        self._publisher.note_start(diagnosis)
        return RecoveryPreview(has_steps, has_leftovers or diagnosis.misleads_tensorflow)

    def recover(
        self, basename: str | None, defer: Callable[[StagedCheckpoint], None] | None = None
    ) -> Recovery:
        """Brings bucket and stage to agree. The caller holds the stage, and is saving nothing.

        Without a `basename`, it is taken from what the run has saved so far. The newest staged
        step is committed first, and the others after it or by whoever `defer` hands them to.
        """
        self._finished, self._problems = [], []
        self._recover(basename, defer)
        self._connection.wait_for_permissions()
        return self.starting_point()

    def starting_point(self) -> Recovery:
        """Returns where training goes on from, as of the last look or recovery."""
        publisher, state = self._publisher, self._publisher.state
        unscheduled = dict(state.unscheduled).get(state.latest) if state else None
        path, step = publisher.latest_path, publisher.committed_step
        return Recovery(
            path, step, self._finished, self._problems, unscheduled.after if unscheduled else None
        )

    def _recover(
        self, basename: str | None, defer: Callable[[StagedCheckpoint], None] | None
    ) -> None:
        publisher = self._publisher
        publisher.take_over()
        publisher.cleaner.start_over()
        diagnosis, waiting = despite_races(lambda: self._mend(basename))
        publisher.note_start(diagnosis)
        require_a_start(diagnosis, self._store.url(""), bool(waiting))
        prefixes = {staged.save.prefix for staged in waiting}
        # A mark counts too, since a dead job's request may yet give that step a final name.
        marks = self._reader.marks() if len(waiting) > 1 else ()
        publisher.half_placed = {s.step for s in diagnosis.steps} | {mark.step for mark in marks}
        # First, since no later recovery looks behind a newer step. Only the last signs of the run
        # wait, or a restart without this stage would begin afresh.
        last_signs = diagnosis.last_signs_of_run()
        despite_races(lambda: publisher.writer.set_aside_damaged(diagnosis, last_signs | prefixes))
        for staged in [*waiting[-1:], *([] if defer else waiting[:-1])]:
            logger.info("Finishing step %d, which was left in the stage.", staged.save.step)
            try:
                publisher.publish(staged)
            except CheckpointLost:  # An old job's late delete took a shard.
                self._recover(self.basename, defer)
                return
            self._finished.append(staged.save.prefix)
        if last_signs:
            despite_races(lambda: publisher.writer.set_aside_damaged(diagnosis, prefixes))
        publisher.cleaner.collect(names.TEMP)
        publisher.collect_parts()
        if not waiting:
            self._tell_of_later_steps(diagnosis)
        if defer:
            for staged in waiting[:-1]:
                defer(staged)

    def _diagnose(self, stored: StoredState, basename: str | None) -> Diagnosis:
        named, step = names.split_prefix(prefix_of(stored.state.latest) if stored.state else "")
        usual = names.DEFAULT_BASENAME if step == names.NO_STEP else named
        self.basename = basename or self._stage.basename() or usual
        found = self._reader.checkpoints(self.basename)
        return diagnose(self._reader, stored, found, self.basename)

    def _mend(self, basename: str | None) -> tuple[Diagnosis, list[StagedCheckpoint]]:
        """Fences off older jobs, mends the state file, and returns what is left to commit."""
        publisher, writer, stage = self._publisher, self._publisher.writer, self._stage
        stored = writer.load_state()
        publisher.cleaner.fence_parts(publisher.parts_in_use)
        diagnosis = self._diagnose(stored, basename)
        if diagnosis.target and not diagnosis.target.verdict.may_load and diagnosis.newest:
            require_a_start(diagnosis, self._store.url(""), True)
        if diagnosis.rolled_back:
            writer.ownership.begin_new_run()
        plan = leftovers.plan(self._reader, stage, diagnosis, writer.ownership.owner.run_id)
        leftovers.apply(plan, stage, self._tell_of_problem)
        if plan.unsealed or plan.spent or plan.refused:
            return self._mend(self.basename)  # The parts of what was set aside are not fenced yet.
        placed = plan.placed.save if plan.placed else None
        unscheduled = [(placed.prefix, placed.unscheduled)] if placed and placed.unscheduled else []
        writer.repair_state(diagnosis, unscheduled=unscheduled)
        for staged in plan.done:
            stage.discard(staged.save.folder)
        if plan.placed:
            if not diagnosis.state_names_newest:
                publisher.announce(plan.placed)
                self._finished.append(plan.placed.save.prefix)
            stage.release(plan.placed)
        return diagnosis, plan.waiting

    def _tell_of_problem(self, kind: str, message: str, **details: Any) -> None:
        self._problems.append(message)
        self._events.tell(kind, message, **details)

    def _tell_of_later_steps(self, diagnosis: Diagnosis) -> None:
        url, latest = self._store.url, self._publisher.latest_path
        others = [one.step for one in diagnosis.passed_over if url(one.prefix) != latest]
        if others:
            logger.warning(
                "Going on from %s, as the state file says. Other checkpoints stay until training "
                "saves them anew. To go on from step %d instead, stop the job and run: %s --yes",
                latest,
                others[0],
                repair_command(url(""), others[0]),
            )
