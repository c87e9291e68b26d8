"""The whole protocol for one run and one stage. It starts no threads and keeps no time itself."""

from __future__ import annotations

import dataclasses
import random
import shlex
from typing import Callable, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import EventLog, logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish import recovery
from tfckpt_hooks.run import mend
from tfckpt_hooks.run.checkpoint import basename_of, list_steps
from tfckpt_hooks.run.cleanup import Cleaner
from tfckpt_hooks.run.commit import commit, doomed_on_arrival
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose, require_a_start, require_movable
from tfckpt_hooks.run.marks import list_marks
from tfckpt_hooks.run.ownership import despite_races, new_id
from tfckpt_hooks.run.reader import Examiner
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage import checks as staged_checks
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore
from tfckpt_hooks.storage.store import NotFound, SourceError, Store
from tfckpt_hooks.transfer.upload import Uploader

_CLEANUP_ATTEMPTS = 8
_READ_ATTEMPTS = 3
IAM_SECONDS = 600.0


class StepLost(CheckpointError):
    """A staged step's files are gone or damaged, so that nothing can commit it."""


class Resume(NamedTuple):
    """Where training goes on from."""

    path: str | None  # None to start afresh.
    step: int | None  # None if `path` is not one of the run's own steps.


class Outlook(NamedTuple):
    has_staged_steps: bool
    needs_mending: bool  # For TensorFlow to find the right checkpoint, or to empty the stage.


class Publisher:
    """`store` makes one attempt at each request; the retrying is added here."""

    def __init__(
        self,
        store: Store,
        stage: Stage,
        retry: RetryPolicy,
        retire_grace: float,
        clock: Clock,
        rng: random.Random,
        workers: ThreadPool,
        journal: EventLog,
        open_folder: Callable[[str], Store] | None = None,
        deleters: ThreadPool | None = None,
    ) -> None:
        brief = dataclasses.replace(
            retry, max_attempts=_CLEANUP_ATTEMPTS, max_delay=min(retry.max_delay, 2)
        )
        brief_store = RetryingStore(store, Retrier(brief, clock, rng, journal.note_retry))
        self._retrier = Retrier(retry, clock, rng, journal.note_retry)
        self.stage = stage
        self.run = RunWriter(RetryingStore(store, self._retrier), clock, rng, workers, journal)
        self.examiner = Examiner(self.run.store, open_folder)
        self.uploader = Uploader(self.run.store, workers, clock)
        self.cleaner = Cleaner(self.run, brief_store, retire_grace, deleters or workers)
        self.retention = Retention()
        self.basename = names.DEFAULT_BASENAME
        self.latest_path: str | None = None  # What TensorFlow would restore.
        self.latest_step: int | None = None  # The global step in that, if known; 0 without one.
        self._half_placed: set[int] = set()

    @property
    def committed_step(self) -> int | None:
        return step_of(self.run.state.latest) if self.run.state else None

    @property
    def committed_path(self) -> str | None:
        return self.run.store.url(self.run.state.latest) if self.run.state else None

    def look(self, basename: str | None, with_stage: bool) -> Outlook:
        """Finds where training would go on from, or refuses. It disturbs no running job."""
        store, folder = self.run.store, self.run.store.url("")
        store.list_page(names.OWNER, True, None)
        # Permission is judged before existence, so nothing has to be made just to delete it.
        store.delete(f"{names.TEMP}probe", if_generation=1)
        diagnosis = despite_races(lambda: self._diagnose(basename))
        has_steps = has_leftovers = False
        if with_stage and self.stage.steps.is_dir():
            run_id = recovery.run_id_of(store, self.stage)
            judgement = recovery.judge_stage(store, self.stage, diagnosis, run_id, read=False)
            has_steps = bool(judgement.waiting) and not diagnosis.rolled_back
            left = self.stage.step_folders() or any(self.stage.side.glob("*"))
            has_leftovers = bool(left) and not judgement.disagreement
        require_a_start(diagnosis, folder, has_steps)
        require_movable(diagnosis, folder)
        self.run.state = mend.sound_state(diagnosis, 0) if diagnosis.newest else None
        self._note_start(diagnosis)
        state = diagnosis.stored.state
        sound = diagnosis.newest is None or (
            state is not None
            and state.latest == diagnosis.newest.prefix
            and diagnosis.state_names_newest
            and not (diagnosis.stored.has_byte_order_mark or diagnosis.rolled_back)
        )
        return Outlook(has_steps, has_leftovers or not sound)

    def take_over(self) -> None:
        self.run.ownership.take(lambda: recovery.lost_run_id(self.run.store, self.stage))

    def recover(
        self, basename: str | None, defer: Callable[[StagedCheckpoint], None] | None = None
    ) -> Resume:
        """Brings bucket and stage to agree. The caller holds the stage, and is saving nothing.

        Without a `basename`, it is taken from what the run has saved so far. The newest staged
        step is committed first, and the others after it or by whoever `defer` hands them to.
        """
        run = self.run
        self.take_over()
        self.cleaner.start_over()
        diagnosis, waiting = despite_races(lambda: self._mend(basename))
        self._note_start(diagnosis)
        require_a_start(diagnosis, run.store.url(""), bool(waiting))
        prefixes = {staged.save.prefix for staged in waiting}
        # A mark counts too, since a dead job's request may yet give that step a final name.
        marks = list_marks(run.store) if len(waiting) > 1 else ()
        self._half_placed = {s.step for s in diagnosis.steps} | {mark.step for mark in marks}

        def set_aside_unsound(but: set[str]) -> None:
            despite_races(lambda: mend.set_aside_unsound(run, diagnosis, but | prefixes))

        # First, since no later recovery looks behind a newer step. Only the last signs of the run
        # wait, or a restart without this stage would begin afresh.
        last_signs = mend.last_signs_of_run(diagnosis)
        set_aside_unsound(but=last_signs)
        later = waiting[:-1] if defer else []
        for staged in [*waiting[-1:], *waiting[len(later) : -1]]:
            logger.info("Finishing step %d, which was left in the stage.", staged.save.step)
            try:
                self.publish(staged)
            except StepLost:  # An old job's late delete took a shard.
                return self.recover(self.basename, defer)
        if last_signs:
            set_aside_unsound(but=set())
        self.cleaner.collect(names.TEMP)
        self.collect_parts()
        if diagnosis.passed_over and not waiting:
            self._tell_of_later_steps(diagnosis)
        for staged in later:
            assert defer is not None
            defer(staged)
        self._retrier.forbidden_limit = IAM_SECONDS  # What was allowed may soon be again.
        return Resume(self.latest_path, self.committed_step)

    def new_save(self, prefix: str, step: int, time: float, part_size: int) -> SaveAttempt:
        save_id = new_id(self.run.rng)
        return SaveAttempt(
            prefix, step, save_id, time, part_size, self.stage.steps / f"{step}-{save_id}"
        )

    def publish(self, staged: StagedCheckpoint) -> None:
        save = staged.save
        try:
            self._commit(staged)
        except StepLost:
            raise
        except CheckpointError as error:
            conflict = isinstance(error, WriterConflictError)
            raise (WriterConflictError if conflict else CheckpointError)(
                f"step {save.step} was not committed: {str(error).rstrip('.')}. The staged copy is "
                f"in {save.folder}; a restart, or `tfckpt push`, commits it "
                "unless the run has moved on."
            ) from error
        is_newest = save.step == self.committed_step
        if is_newest:
            self.latest_path, self.latest_step = self.committed_path, save.step
        self._announce(staged)
        if is_newest:
            self.stage.release(staged)
        else:
            self.stage.discard(save.folder)

    def superfluous(self, queued: Sequence[StagedCheckpoint]) -> list[StagedCheckpoint]:
        """Those that a later commit has passed, and that retention would delete at once."""
        passed = [s.save for s in queued if s.save.step < (self.committed_step or 0)]
        doomed = {save.id for save in doomed_on_arrival(self.run, passed, self.retention)}
        return [s for s in queued if s.save.id in doomed and s.save.step not in self._half_placed]

    def skip(self, staged: StagedCheckpoint) -> None:
        step = staged.save.step
        message = f"step {step} dropped: keep_checkpoint_max would delete it as soon as it was up."
        self.run.journal.tell("dropped", message, step=step)
        self.uploader.forget(staged.save)
        self.stage.discard(staged.save.folder)

    def note_foreign_save(self) -> None:
        """Another Saver of this job has rewritten the state file, as it would without us."""
        state = self.run.load_state().state
        if state:
            self.latest_path, self.latest_step = self.examiner.path_of(state.latest), None

    def collect_parts(self) -> None:
        self.cleaner.collect(names.PARTS, self._parts_in_use)
        self.cleaner.remove_empty_folders()

    def _commit(self, staged: StagedCheckpoint) -> None:
        for attempt in range(1, _READ_ATTEMPTS + 1):
            try:
                problem = staged_checks.find_contradiction(staged)
                if problem:
                    raise SourceError(problem)
                return commit(self.run, self.uploader, staged, self.retention, self.cleaner.deleted)
            except (SourceError, NotFound) as error:
                loss = staged_checks.find_local_damage(staged)
                loss = loss or staged_checks.find_missing_shard(self.run.store, staged)
                if loss:
                    raise StepLost(f"step {staged.save.step} was lost: {loss}") from error
                if attempt == _READ_ATTEMPTS:
                    raise
            finally:
                self.uploader.forget(staged.save)
        return None

    def _parts_in_use(self) -> list[str]:
        return [f"{names.PARTS}{folder.name}/" for folder in self.stage.step_folders()]

    def _diagnose(
        self, basename: str | None, fence: Callable[[], None] = lambda: None
    ) -> Diagnosis:
        stored = self.run.load_state()
        self.basename = basename or self.stage.basename() or basename_of(stored.state)
        fence()
        steps = list_steps(self.run.store, self.basename)
        return diagnose(self.examiner, stored, steps, self.basename)

    def _mend(self, basename: str | None) -> tuple[Diagnosis, list[StagedCheckpoint]]:
        run = self.run
        diagnosis = self._diagnose(basename, lambda: self.cleaner.fence_parts(self._parts_in_use))
        if diagnosis.named and not diagnosis.named.verdict.may_load and diagnosis.newest:
            require_a_start(diagnosis, run.store.url(""), True)
        if diagnosis.rolled_back:
            run.ownership.begin_new_run()
        folders = self.stage.step_folders()
        judgement = recovery.vet_stage(run, self.stage, diagnosis)
        if not all(folder.exists() for folder in folders):
            return self._mend(self.basename)  # The parts of what was set aside are not fenced yet.
        mend.mend_state(run, diagnosis)
        for staged in judgement.done:
            self.stage.discard(staged.save.folder)
        if judgement.placed:
            if not diagnosis.state_names_newest:
                self._announce(judgement.placed)
            self.stage.release(judgement.placed)
        return diagnosis, judgement.waiting

    def _note_start(self, diagnosis: Diagnosis) -> None:
        self.latest_path = diagnosis.seed.path if diagnosis.seed else self.committed_path
        self.latest_step = diagnosis.verdict.global_step if diagnosis.verdict else 0

    def _tell_of_later_steps(self, diagnosis: Diagnosis) -> None:
        others = [
            s for s in diagnosis.passed_over if self.run.store.url(s.prefix) != self.latest_path
        ]
        if others:
            logger.warning(
                "Going on from %s, as the state file says. Other steps stay until training saves "
                "them anew. To go on from step %d instead, stop the job and run: %s",
                self.latest_path,
                others[0].step,
                shlex.join(
                    [
                        "tfckpt",
                        "repair",
                        self.run.store.url("").rstrip("/"),
                        "--step",
                        str(others[0].step),
                        "--yes",
                    ]
                ),
            )

    def _announce(self, staged: StagedCheckpoint) -> None:
        save = staged.save
        seconds, path = max(0.0, self.run.clock.time() - save.time), self.run.store.url(save.prefix)
        self.run.journal.tell(
            "committed",
            f"step {save.step} committed: {path}, {format_size(staged.size)}, "
            f"{format_seconds(seconds)} after its snapshot.",
            step=save.step,
            path=path,
            size=staged.size,
            seconds=seconds,
        )
