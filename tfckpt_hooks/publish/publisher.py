"""Carries out the commit protocol for one run and one stage. It starts no threads."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, NotFound, SourceError, WriterConflictError
from tfckpt_hooks.events import StagedStepLost, logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import Parent, StagedCheckpoint
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish import recovery
from tfckpt_hooks.run.checkpoint import StoredState
from tfckpt_hooks.run.cleanup import Cleaner
from tfckpt_hooks.run.commit import Committer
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
from tfckpt_hooks.run.writer import RunWriter, take_over
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage import checks
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, Store
from tfckpt_hooks.transfer.upload import Uploader

_READ_ATTEMPTS = 3


class CheckpointLost(CheckpointError):
    """A staged checkpoint's files are gone or damaged, so that nothing can commit it."""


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
class Publisher:
    """Recovers a run, and commits staged checkpoints to it. Until `take_over` it only reads."""

    _connection: Connection
    _reader: RunReader
    _uploader: Uploader
    _stage: Stage
    _retire_grace: float
    _deleters: ThreadPool

    def __post_init__(self) -> None:
        self.retention = SaverRetention()
        self.basename = names.DEFAULT_BASENAME
        self.latest_path: str | None = None  # What TensorFlow would restore.
        self.latest_step: int | None = None  # The global step in that, if known; 0 without one.
        self._store, self._clock = self._connection.store, self._connection.clock
        self._events = self._connection.events
        self._taken_over: RunWriter | None = None
        self._state_seen: State | None = None
        self._half_placed: set[int] = set()
        self._finished: list[str] = []
        self._problems: list[str] = []

    @property
    def run_id(self) -> str:
        """The run's id, or "" before the takeover."""
        return self._taken_over.ownership.owner.run_id if self._taken_over else ""

    @property
    def state(self) -> State | None:
        return self._taken_over.state if self._taken_over else self._state_seen

    @property
    def committed_step(self) -> int | None:
        state = self.state
        return step_of(state.latest) if state else None

    @property
    def committed_path(self) -> str | None:
        state = self.state
        return self._store.url(state.latest) if state else None

    def listed_steps(self) -> set[int]:
        state = self.state
        return set(map(step_of, state.paths if state else ()))

    def look(self, basename: str | None, with_stage: bool) -> RecoveryPreview:
        """Finds where training would go on from, or refuses. It disturbs no running job."""
        reader, stage, folder = self._reader, self._stage, self._store.url("")
        self._store.list_page(names.OWNER, True, None)
        # Permission is judged before existence, so nothing has to be made just to delete it.
        self._store.delete(f"{names.TEMP}probe", if_generation=1)
        diagnosis = despite_races(lambda: self._diagnose(reader.read_state(), basename))
        has_steps = has_leftovers = False
        if with_stage and stage.steps.is_dir():
            run_id = recovery.run_id_of(reader, stage)
            plan = recovery.plan(reader, stage, diagnosis, run_id, read=False)
            has_steps = bool(plan.waiting) and not diagnosis.rolled_back
            left = stage.step_folders() or any(stage.side.glob("*"))
            has_leftovers = bool(left) and not plan.disagreement
        require_a_start(diagnosis, folder, has_steps)
        require_movable(diagnosis, folder)
        if not (diagnosis.stored.info or stage.run_id() or reader.stat(names.OWNER)):
            require_no_guess(diagnosis, folder)
        self._state_seen = diagnosis.sound_state(0) if diagnosis.newest else None
        self._note_start(diagnosis)
        return RecoveryPreview(has_steps, has_leftovers or diagnosis.misleads_tensorflow)

    def take_over(self) -> None:
        """Becomes the run's owner. A later call only confirms, or two jobs would trade places."""
        if self._taken_over:
            self.confirm_ownership()
            return
        reader, connection = self._reader, self._connection
        writer = take_over(reader, connection, lambda: recovery.lost_run_id(reader, self._stage))
        writer.state = self._state_seen
        self._committer = Committer(writer, reader, self._uploader, connection)
        self.cleaner = Cleaner(
            writer, connection, self._retire_grace, self._deleters, lambda: self.retention
        )
        self._taken_over = writer

    def confirm_ownership(self, store: Store | None = None) -> None:
        self._writer.ownership.confirm(store)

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
        unscheduled = dict(self.state.unscheduled).get(self.state.latest) if self.state else None
        path, step = self.latest_path, self.committed_step
        return Recovery(
            path, step, self._finished, self._problems, unscheduled.after if unscheduled else None
        )

    def publish(
        self,
        staged: StagedCheckpoint,
        on_commit: Callable[[StagedCheckpoint], None] = lambda staged: None,
        clear_away: Callable[[Callable[[], None]], None] = lambda task: task(),
    ) -> None:
        """Commits a checkpoint, and hands the removal of its staged files to `clear_away`."""
        save = staged.save
        if not staged.is_finite:
            self._keep_aside(staged)
            return
        try:
            self._commit(staged)
        except CheckpointLost:
            raise
        except CheckpointError as error:
            conflict = isinstance(error, WriterConflictError)
            fate = "; a restart, or `tfckpt push`, commits it unless the run has moved on"
            copy = f"is in {save.folder}{fate}" if save.folder.is_dir() else "has been deleted"
            raise (WriterConflictError if conflict else CheckpointError)(
                f"step {save.step} was not committed: {str(error).rstrip('.')}. "
                f"The staged copy {copy}."
            ) from error
        is_newest = save.step == self.committed_step
        if is_newest:
            self.latest_path, self.latest_step = self.committed_path, save.step
        on_commit(staged)
        self._announce(staged)
        stage = self._stage
        clear_away(lambda: stage.release(staged) if is_newest else stage.discard(save.folder))

    def superfluous(self, queued: Sequence[StagedCheckpoint]) -> list[StagedCheckpoint]:
        """Returns those that a later commit has passed, and that retention would delete at once."""
        passed = [s.save for s in queued if s.save.step < (self.committed_step or 0)]
        doomed = self._committer.doomed_on_arrival(passed, self.retention) - self._half_placed
        return [staged for staged in queued if staged.save.step in doomed]

    def skip(self, staged: StagedCheckpoint) -> None:
        """Drops a superfluous checkpoint from the stage."""
        step = staged.save.step
        message = f"step {step} dropped: retention would delete it as soon as it was up."
        self._events.tell("dropped", message, step=step)
        self._uploader.forget(staged.save)
        self._stage.discard(staged.save.folder)

    def report_lost(self, staged: StagedCheckpoint, loss: CheckpointLost) -> None:
        folder, message = staged.save.folder, f"{loss}."
        if folder.is_dir():
            message += f" What is left of it is in {self._stage.set_aside(folder)}."
        self._events.tell("lost", message, step=staged.save.step)
        self._events.publish(StagedStepLost(staged.save.step))

    def make_latest_regular(self) -> None:
        """Has the latest count as a regular save, since stock keeps the step that ends a run."""
        state = self.state
        if state and state.latest in dict(state.unscheduled):
            unscheduled = tuple(item for item in state.unscheduled if item[0] != state.latest)
            self._writer.write_state(state._replace(unscheduled=unscheduled))

    def note_foreign_save(self) -> None:
        """Follows a state file that another Saver of this job has rewritten."""
        state = self._writer.load_state().state
        if state:
            self.latest_path, self.latest_step = self._reader.path_of(state.latest), None

    def note_rewritten_files(self) -> None:
        """Tells the stage of the latest's new index, by which it knows its parent."""
        index = self.state and self._reader.stat(f"{self.state.latest}.{names.INDEX}")
        if index:
            self._stage.set_parent(Parent(self.run_id, self.committed_step, index.crc))

    def set_aside(self, files: Sequence[ObjectInfo], reason: str) -> str:
        return self._writer.set_aside(files, reason)

    def collect_parts(self) -> None:
        self.cleaner.collect(names.PARTS, self._parts_in_use)

    @property
    def _writer(self) -> RunWriter:
        assert self._taken_over is not None
        return self._taken_over

    def _recover(
        self, basename: str | None, defer: Callable[[StagedCheckpoint], None] | None
    ) -> None:
        self.take_over()
        self.cleaner.start_over()
        diagnosis, waiting = despite_races(lambda: self._mend(basename))
        self._note_start(diagnosis)
        require_a_start(diagnosis, self._store.url(""), bool(waiting))
        prefixes = {staged.save.prefix for staged in waiting}
        # A mark counts too, since a dead job's request may yet give that step a final name.
        marks = self._reader.marks() if len(waiting) > 1 else ()
        self._half_placed = {s.step for s in diagnosis.steps} | {mark.step for mark in marks}
        # First, since no later recovery looks behind a newer step. Only the last signs of the run
        # wait, or a restart without this stage would begin afresh.
        last_signs = diagnosis.last_signs_of_run()
        despite_races(lambda: self._writer.set_aside_damaged(diagnosis, last_signs | prefixes))
        for staged in [*waiting[-1:], *([] if defer else waiting[:-1])]:
            logger.info("Finishing step %d, which was left in the stage.", staged.save.step)
            try:
                self.publish(staged)
            except CheckpointLost:  # An old job's late delete took a shard.
                self._recover(self.basename, defer)
                return
            self._finished.append(staged.save.prefix)
        if last_signs:
            despite_races(lambda: self._writer.set_aside_damaged(diagnosis, prefixes))
        self.cleaner.collect(names.TEMP)
        self.collect_parts()
        if not waiting:
            self._tell_of_later_steps(diagnosis)
        if defer:
            for staged in waiting[:-1]:
                defer(staged)

    def _commit(self, staged: StagedCheckpoint) -> None:
        for attempt in range(1, _READ_ATTEMPTS + 1):
            try:
                problem = checks.find_contradiction(staged)
                if problem:
                    raise SourceError(problem)
                self._committer.commit(staged, self.retention, self.cleaner.deleted)
                return
            except (SourceError, NotFound) as error:
                loss = checks.find_local_damage(staged)
                loss = loss or checks.find_missing_shard(self._reader, staged)
                if loss:
                    raise CheckpointLost(f"step {staged.save.step} was lost: {loss}") from error
                if attempt == _READ_ATTEMPTS:
                    raise
            finally:
                self._uploader.forget(staged.save)

    def _keep_aside(self, staged: StagedCheckpoint) -> None:
        step, path = staged.save.step, self._committer.keep_aside(staged)
        message = f"The weights of step {step} are not finite. They are kept as {path}."
        self._events.tell("set_aside", message, step=step, path=path)
        self._uploader.forget(staged.save)
        self._stage.discard(staged.save.folder)

    def _parts_in_use(self) -> list[str]:
        return [f"{names.PARTS}{folder.name}/" for folder in self._stage.step_folders()]

    def _diagnose(self, stored: StoredState, basename: str | None) -> Diagnosis:
        named, step = names.split_prefix(prefix_of(stored.state.latest) if stored.state else "")
        usual = names.DEFAULT_BASENAME if step == names.NO_STEP else named
        self.basename = basename or self._stage.basename() or usual
        found = self._reader.checkpoints(self.basename)
        return diagnose(self._reader, stored, found, self.basename)

    def _mend(self, basename: str | None) -> tuple[Diagnosis, list[StagedCheckpoint]]:
        """Fences off older jobs, mends the state file, and returns what is left to commit."""
        writer, stage = self._writer, self._stage
        stored = writer.load_state()
        self.cleaner.fence_parts(self._parts_in_use)
        diagnosis = self._diagnose(stored, basename)
        if diagnosis.target and not diagnosis.target.verdict.may_load and diagnosis.newest:
            require_a_start(diagnosis, self._store.url(""), True)
        if diagnosis.rolled_back:
            writer.ownership.begin_new_run()
        plan = recovery.plan(self._reader, stage, diagnosis, writer.ownership.owner.run_id)
        recovery.apply(plan, stage, self._tell_of_problem)
        if plan.unsealed or plan.spent or plan.refused:
            return self._mend(self.basename)  # The parts of what was set aside are not fenced yet.
        placed = plan.placed.save if plan.placed else None
        unscheduled = [(placed.prefix, placed.unscheduled)] if placed and placed.unscheduled else []
        writer.repair_state(diagnosis, unscheduled=unscheduled)
        for staged in plan.done:
            stage.discard(staged.save.folder)
        if plan.placed:
            if not diagnosis.state_names_newest:
                self._announce(plan.placed)
                self._finished.append(plan.placed.save.prefix)
            stage.release(plan.placed)
        return diagnosis, plan.waiting

    def _note_start(self, diagnosis: Diagnosis) -> None:
        self.latest_path = diagnosis.seed.path if diagnosis.seed else self.committed_path
        self.latest_step = diagnosis.verdict.global_step if diagnosis.verdict else 0

    def _tell_of_problem(self, kind: str, message: str, **details: Any) -> None:
        self._problems.append(message)
        self._events.tell(kind, message, **details)

    def _tell_of_later_steps(self, diagnosis: Diagnosis) -> None:
        url = self._store.url
        others = [one.step for one in diagnosis.passed_over if url(one.prefix) != self.latest_path]
        if others:
            logger.warning(
                "Going on from %s, as the state file says. Other checkpoints stay until training "
                "saves them anew. To go on from step %d instead, stop the job and run: %s --yes",
                self.latest_path,
                others[0],
                repair_command(url(""), others[0]),
            )

    def _announce(self, staged: StagedCheckpoint) -> None:
        save, size = staged.save, staged.size
        seconds, path = max(0.0, self._clock.time() - save.time), self._store.url(save.prefix)
        message = (
            f"step {save.step} committed: {path}, {format_size(size)}, "
            f"{format_seconds(seconds)} after its snapshot."
        )
        self._events.tell(
            "committed", message, step=save.step, path=path, size=size, seconds=seconds
        )
