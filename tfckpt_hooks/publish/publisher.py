"""The whole protocol for one run and one stage. It starts no threads and keeps no time itself."""

from __future__ import annotations

import dataclasses
import random
from typing import NamedTuple

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.formats import names
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish import mend
from tfckpt_hooks.publish.cleanup import Cleaner
from tfckpt_hooks.publish.commit import commit
from tfckpt_hooks.publish.journal import Journal
from tfckpt_hooks.publish.manifest import MANIFEST, Save, StagedStep
from tfckpt_hooks.publish.ownership import despite_races, new_id
from tfckpt_hooks.publish.recovery import find_missing_shard, vet_stage
from tfckpt_hooks.publish.run import Run, step_of
from tfckpt_hooks.publish.stage import Stage
from tfckpt_hooks.publish.survey import basename_of, list_steps
from tfckpt_hooks.publish.upload import Uploader
from tfckpt_hooks.publish.workers import Workers
from tfckpt_hooks.storage.clock import Clock
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore
from tfckpt_hooks.storage.store import NotFound, Store

_CLEANUP_ATTEMPTS = 8


class Resume(NamedTuple):
    """Where training goes on from."""

    path: str | None  # None to start afresh.
    step: int | None  # None if `path` is not one of the run's own steps.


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
        workers: Workers,
        journal: Journal,
    ) -> None:
        def retrying(policy: RetryPolicy) -> Store:
            return RetryingStore(store, Retrier(policy, clock, rng, journal.note_retry))

        brief = dataclasses.replace(
            retry, max_attempts=_CLEANUP_ATTEMPTS, max_delay=min(retry.max_delay, 2)
        )
        self.stage = stage
        self.run = Run(retrying(retry), clock, rng, workers, journal)
        self.uploader = Uploader(self.run.store, workers, clock)
        self.cleaner = Cleaner(self.run, retrying(brief), retire_grace)
        self.retention = Retention()
        self.basename = names.DEFAULT_BASENAME
        self._seed: str | None = None

    @property
    def committed_step(self) -> int | None:
        return step_of(self.run.state.latest) if self.run.state else None

    @property
    def committed_path(self) -> str | None:
        return self.run.store.url(self.run.state.latest) if self.run.state else None

    @property
    def latest_path(self) -> str | None:
        return self.committed_path or self._seed

    def check_access(self) -> None:
        """Takes ownership, and with it tries list, read, create and delete."""
        store = self.run.store
        store.list_page(names.OWNER, True, None)
        # Permission is judged before existence, so nothing has to be made just to delete it.
        store.delete(f"{names.TEMP}probe", if_generation=1)
        self.run.ownership.take()

    def recover(self, basename: str | None) -> Resume:
        """Brings bucket and stage to agree. The caller holds the stage, and is saving nothing.

        Without a `basename`, it is taken from what the run has saved so far.
        """
        run = self.run
        run.ownership.take()
        diagnosis, waiting = despite_races(lambda: self._mend(basename))
        self._seed = None
        if diagnosis.newest is None and not waiting:
            self._seed = mend.starting_point_without_steps(run, diagnosis)

        def set_aside_unsound(but: set[str]) -> None:
            keep = but | {staged.save.prefix for staged in waiting}
            despite_races(lambda: mend.set_aside_unsound(run, diagnosis, keep))

        # First, since no later recovery looks behind a newer step. Only the last signs of the run
        # wait, or a restart without this stage would begin afresh.
        last_signs = mend.last_signs_of_run(diagnosis)
        set_aside_unsound(but=last_signs)
        for staged in waiting:
            logger.info("Finishing step %d, which was left in the stage.", staged.save.step)
            try:
                self.publish(staged)
            except CheckpointError as error:
                if isinstance(error.__cause__, NotFound) and find_missing_shard(run, staged):
                    return self.recover(self.basename)  # An old job's late delete took it.
                raise
        if last_signs:
            set_aside_unsound(but=set())
        self.cleaner.collect(names.TEMP)
        self.collect_parts()
        return Resume(self.latest_path, self.committed_step)

    def new_save(self, prefix: str, step: int, time: float, part_size: int) -> Save:
        save_id = new_id(self.run.rng)
        return Save(prefix, step, save_id, time, part_size, self.stage.steps / f"{step}-{save_id}")

    def publish(self, staged: StagedStep) -> None:
        save = staged.save
        try:
            commit(self.run, self.uploader, staged, self.retention)
        except CheckpointError as error:
            conflict = isinstance(error, WriterConflictError)
            raise (WriterConflictError if conflict else CheckpointError)(
                f"step {save.step} was not committed: {str(error).rstrip('.')}. The staged copy is "
                f"in {save.folder}; a restart, or `tfckpt push`, commits it "
                "unless the run has moved on."
            ) from error
        finally:
            self.uploader.forget(save)
        self._announce(staged)
        self.stage.release(staged)

    def collect_parts(self) -> None:
        self.cleaner.collect(names.PARTS, self._parts_in_use)

    def _parts_in_use(self) -> list[str]:
        return [f"{names.PARTS}{folder.name}/" for folder in self.stage.step_folders()]

    def _mend(self, basename: str | None) -> tuple[mend.Diagnosis, list[StagedStep]]:
        run = self.run
        stored = run.load_state()
        self.basename = basename or self.stage.basename() or basename_of(stored.state)
        self.cleaner.fence_parts(self._parts_in_use)
        diagnosis = mend.diagnose(run.store, stored, list_steps(run.store, self.basename))
        if diagnosis.rolled_back:
            run.ownership.begin_new_run()
        sealed = [f for f in self.stage.step_folders() if (f / MANIFEST).exists()]
        waiting, placed = vet_stage(run, self.stage, diagnosis)
        if not all(folder.exists() for folder in sealed):
            return self._mend(self.basename)  # The parts of what was set aside are not fenced yet.
        mend.mend_state(run, diagnosis)
        if placed:
            if not diagnosis.state_names_newest:
                self._announce(placed)
            self.stage.release(placed)
        return diagnosis, waiting

    def _announce(self, staged: StagedStep) -> None:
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
