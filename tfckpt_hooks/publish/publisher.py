"""Commits staged checkpoints to one run, as its owner. It starts no threads."""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

from tfckpt_hooks.errors import CheckpointError, NotFound, SourceError, WriterConflictError
from tfckpt_hooks.events import StagedStepLost
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import Parent, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish import leftovers
from tfckpt_hooks.run.cleanup import Cleaner
from tfckpt_hooks.run.commit import Committer
from tfckpt_hooks.run.diagnosis import Diagnosis
from tfckpt_hooks.run.reader import RunReader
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


@dataclasses.dataclass(eq=False)
class Publisher:
    """Commits checkpoints, and knows what is committed: until `take_over`, as of the last look."""

    _connection: Connection
    _reader: RunReader
    _uploader: Uploader
    _stage: Stage
    _retire_grace: float
    _deleters: ThreadPool

    def __post_init__(self) -> None:
        self.retention = SaverRetention()
        self.latest_path: str | None = None  # What TensorFlow would restore.
        self.latest_step: int | None = None  # The global step in that, if known; 0 without one.
        self._store, self._clock = self._connection.store, self._connection.clock
        self._events = self._connection.events
        self._taken_over: RunWriter | None = None
        self._state_seen: State | None = None
        self.half_placed: set[int] = set()  # Such steps are never skipped.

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

    def note_start(self, diagnosis: Diagnosis) -> None:
        """Notes where a look or a recovery has found that training goes on from."""
        if not self._taken_over:
            self._state_seen = diagnosis.sound_state(0) if diagnosis.newest else None
        self.latest_path = diagnosis.seed.path if diagnosis.seed else self.committed_path
        self.latest_step = diagnosis.verdict.global_step if diagnosis.verdict else 0

    def take_over(self) -> None:
        """Becomes the run's owner. A later call only confirms, or two jobs would trade places."""
        if self._taken_over:
            self.confirm_ownership()
            return
        reader, connection = self._reader, self._connection
        writer = take_over(reader, connection, lambda: leftovers.lost_run_id(reader, self._stage))
        writer.state = self._state_seen
        self._committer = Committer(writer, reader, self._uploader, connection)
        self.cleaner = Cleaner(
            writer, connection, self._retire_grace, self._deleters, lambda: self.retention
        )
        self._taken_over = writer

    def confirm_ownership(self, store: Store | None = None) -> None:
        self.writer.ownership.confirm(store)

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
        self._connection.health.note_upload()
        is_newest = save.step == self.committed_step
        if is_newest:
            self.latest_path, self.latest_step = self.committed_path, save.step
        on_commit(staged)
        self.announce(staged)
        stage = self._stage
        clear_away(lambda: stage.release(staged) if is_newest else stage.discard(save.folder))

    def superfluous(self, queued: Sequence[StagedCheckpoint]) -> list[StagedCheckpoint]:
        """Returns those that a later commit has passed, and that retention would delete at once."""
        passed = [s.save for s in queued if s.save.step < (self.committed_step or 0)]
        doomed = self._committer.doomed_on_arrival(passed, self.retention) - self.half_placed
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
            self.writer.write_state(state._replace(unscheduled=unscheduled))

    def note_foreign_save(self) -> None:
        """Follows a state file that another Saver of this job has rewritten."""
        state = self.writer.load_state().state
        if state:
            self.latest_path, self.latest_step = self._reader.path_of(state.latest), None

    def note_rewritten_files(self) -> None:
        """Tells the stage of the latest's new index, by which it knows its parent."""
        index = self.state and self._reader.stat(f"{self.state.latest}.{names.INDEX}")
        if index:
            self._stage.set_parent(Parent(self.run_id, self.committed_step, index.crc))

    def set_aside(self, files: Sequence[ObjectInfo], reason: str) -> str:
        return self.writer.set_aside(files, reason)

    def announce(self, staged: StagedCheckpoint) -> None:
        save, size = staged.save, staged.size
        seconds, path = max(0.0, self._clock.time() - save.time), self._store.url(save.prefix)
        message = (
            f"step {save.step} committed: {path}, {format_size(size)}, "
            f"{format_seconds(seconds)} after its snapshot."
        )
        self._events.tell(
            "committed", message, step=save.step, path=path, size=size, seconds=seconds
        )

    def parts_in_use(self) -> list[str]:
        return [f"{names.PARTS}{folder.name}/" for folder in self._stage.step_folders()]

    def collect_parts(self) -> None:
        self.cleaner.collect(names.PARTS, self.parts_in_use)

    @property
    def writer(self) -> RunWriter:
        assert self._taken_over is not None
        return self._taken_over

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
