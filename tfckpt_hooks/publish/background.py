"""Runs the publisher in the background for one `train()` call."""

from __future__ import annotations

import functools
import math
import random
import threading
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import CheckpointEvent, CheckpointStatus, EventLog, logger
from tfckpt_hooks.formats.manifest import MANIFEST, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.committer import Committer
from tfckpt_hooks.publish.publisher import Outlook, Publisher, Resume
from tfckpt_hooks.publish.settings import WriterSettings
from tfckpt_hooks.publish.side_file_sender import SideFileSender
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.run.reader import folder_opener
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.runtime.threads import ThreadPool, in_background, is_done, join, start_thread
from tfckpt_hooks.runtime.waiting import Patience, Stuck
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage, stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, open_store
from tfckpt_hooks.storage.locks import StageLock, is_held
from tfckpt_hooks.storage.store import StoreError

T = TypeVar("T")
_LAST_SPOOL_LIMIT = 30.0
_POLL = 0.1
_JOIN_LIMIT = 2.0


class BackgroundPublisher:
    """Its threads commit steps, delete old ones, and send and spool side files.

    A failure stops the commits, and is kept in `failure` for the training thread to raise.
    """

    def __init__(
        self, location: Location, settings: WriterSettings, disk: Disk | None = None
    ) -> None:
        self.location = location
        self.settings = settings
        self.clock = Clock()
        self.failure: CheckpointError | None = None
        self.can_stage = True  # After a failure too, if that was the bucket's.
        self.journal = EventLog(self.clock.time, self._deliver)
        self.stage = Stage(stage_folder(settings.staging_dir, location), disk or Disk())
        self.store = open_store(
            location, settings.retry, settings.rate, self.clock, settings.user_project
        )
        # More threads than connections, so that one that is backing off leaves none idle.
        self._workers = ThreadPool(2 * settings.rate.max_concurrency, "upload", low_priority=True)
        self._deleters = ThreadPool(settings.rate.max_concurrency, "delete", low_priority=True)
        self._callbacks = ThreadPool(1, "on-event")
        self.publisher = Publisher(
            self.store,
            self.stage,
            settings.retry,
            settings.retire_grace,
            self.clock,
            random.Random(),  # Our own, since training code often seeds the shared one.
            self._workers,
            self.journal,
            folder_opener(self.clock, settings.user_project),
            self._deleters,
        )
        run = self.publisher.run
        self.backlog = StageQueue(
            self.stage, self.journal, settings.max_staged_bytes, settings.when_full
        )
        self.journal.on_retry = self.backlog.note_failure
        self.committer = Committer(self.publisher, self.backlog, self.clock)
        self.side_files = SideFiles(run, self.stage, self.backlog.try_charge_side_file)
        self.sender = SideFileSender(
            self.side_files, self.clock, run.ownership.confirm, lambda: self.failure is not None
        )
        self._stage_lock = StageLock(self.stage.lock_file)
        self._threads: list[threading.Thread] = []
        self._task: Future[Any] | None = None
        self._has_looked = False
        # A failing request gives up at the deadline by itself, and can say more about why.
        self._hang_limit = settings.retry.deadline + min(settings.retry.deadline, 60)

    def look(self, basename: str | None = None) -> Outlook:
        """Before the first `recover`. It takes nothing over, and waits out any outage."""
        self._has_looked = True
        return self._open_run(
            lambda: self.publisher.look(basename, not is_held(self.stage.lock_file))
        )

    def recover(self, basename: str | None) -> Resume:
        """Call before every session. It commits the newest staged step, despite any outage."""
        if self._threads:
            self.drain(self.settings.retry.deadline)
        elif not self._has_looked:
            self.look(basename)
        return self._open_run(functools.partial(self._recover, basename))

    def drain(self, limit: float, timeout: float = math.inf) -> bool:
        """Waits for the steps staged so far. Raises after `limit` seconds without progress."""
        give_up, awaited = self.clock.monotonic() + timeout, {s.save.id for s in self.backlog.steps}
        patience = Patience(
            self.clock,
            limit if limit < self.settings.retry.deadline else math.inf,
            self._describe_backlog,
            self.last_progress,
        )

        def is_over() -> bool:
            return bool(self.failure) or awaited.isdisjoint(s.save.id for s in self.backlog.steps)

        while not self.backlog.wait_for(is_over, _POLL):
            if self.clock.monotonic() >= give_up:
                return False
            self.check()
            patience.check()
        self.check()
        return True

    def tidy_up(self, limit: float | None = None) -> None:
        """After the last commit. With a `limit`, only parts are deleted, and only for that long."""
        if not self._threads or self.failure:
            return
        if limit is not None:
            is_done(in_background("tidy", lambda: self.committer.tidy_up(retire=False)), limit)
            return
        try:
            self._despite_hangs("old steps are being deleted", lambda: self.committer.tidy_up(True))
        except Stuck as error:
            logger.warning("%s The next job deletes them.", error)

    def check(self) -> None:
        idle = self.clock.monotonic() - max(self.committer.busy_since, self.last_progress())
        if idle >= self._hang_limit and not self.failure:
            self.fail(
                Stuck(
                    f"Gave up after {format_seconds(idle)} without progress. "
                    f"{self._describe_backlog()}. Check that disk and {self.location}, and restart."
                ),
                can_stage=True,
            )
        if self.failure:
            raise self.failure

    def fail(self, error: BaseException, can_stage: bool = False) -> None:
        if not isinstance(error, CheckpointError):
            cause, error = error, CheckpointError(f"The checkpoint writer failed: {error!r}")
            error.__cause__ = cause
        if isinstance(error, Cancelled) or isinstance(error.__cause__, Cancelled):
            return
        self.can_stage &= can_stage
        if self.failure is None:
            self.failure = error
            self.journal.tell("failed", str(error))
            self.backlog.wake()

    def status(self) -> CheckpointStatus:
        state, transfer = self.publisher.run.state, self.publisher.uploader.current
        steps = {staged.save.step for staged in self.backlog.steps}
        return CheckpointStatus(
            committed_step=self.publisher.committed_step,
            pending_steps=tuple(
                sorted(steps.difference(map(step_of, state.paths) if state and steps else ()))
            ),
            staged_bytes=self.backlog.staged_bytes,
            upload_bytes_per_second=transfer.speed if transfer else 0.0,
            retries=self.journal.retries,
            error=str(self.failure) if self.failure else None,
        )

    def last_progress(self) -> float:
        transfer = self.publisher.uploader.current
        last_part = transfer.last_progress if transfer else -math.inf
        return max(self.committer.last_commit, last_part, self.store.last_sent)

    def close(self) -> None:
        """Stops at once. What is not committed stays in the stage."""
        self.clock.cancel()
        self.store.close()
        self.sender.wake()
        self.committer.wake()
        if self._task:
            is_done(self._task, _JOIN_LIMIT)
        for thread in self._threads:
            join(thread, _JOIN_LIMIT)
        self._workers.close(_JOIN_LIMIT)
        self._deleters.close(_JOIN_LIMIT)
        if self._threads and self.side_files.has_unsent:
            is_done(in_background("spool", self.side_files.spool), _LAST_SPOOL_LIMIT)
            logger.warning("Some summaries are still in %s, for the next start.", self.stage.side)
        self.report_uncommitted()
        self._stage_lock.release()

    def surviving_steps(self) -> list[StagedCheckpoint]:
        """Of the backlog, those that nobody has deleted; all, if the disk hangs."""
        steps = self.backlog.steps
        found = in_background(
            "stat", lambda: [s for s in steps if (s.save.folder / MANIFEST).exists()]
        )
        return found.result() if is_done(found, 0.5) and not found.exception() else list(steps)

    def report_uncommitted(self) -> None:
        surviving, pending = self.surviving_steps(), self.status().pending_steps
        gone = sorted(set(pending) - {staged.save.step for staged in surviving})
        if gone:
            listed = ", ".join(map(str, gone))
            logger.error("Steps lost, as they were deleted from %s: %s.", self.stage.folder, listed)
        if surviving:
            logger.warning(
                "%s. A restart, or `tfckpt push`, commits them unless the run has moved on.",
                self._describe_backlog(surviving),
            )

    def finish_callbacks(self, limit: float) -> None:
        if not self._callbacks.close(limit):
            logger.warning("on_event is still running after %s.", format_seconds(limit))

    def _open_run(self, task: Callable[[], T]) -> T:
        try:
            with self.stage.explaining_errors():
                return self._despite_hangs(
                    f"{self.location} and {self.stage.folder} are being read", task
                )
        except StoreError as error:
            raise CheckpointError(f"Cannot open the run in {self.location}: {error}.") from error

    def _despite_hangs(self, doing: str, task: Callable[[], T]) -> T:
        """On a thread that can be left behind, since a mount can hold a read for ever."""
        patience = Patience(
            self.clock,
            self._hang_limit,
            lambda: doing,
            lambda: max(self.store.last_reply, self.store.last_sent),
        )
        future = in_background("recover", task)
        self._task = future
        while not is_done(future, _POLL):
            patience.check()
        return future.result()

    def _recover(self, basename: str | None) -> Resume:
        first = not self._threads
        if first:
            self.stage.create()
            self.publisher.take_over()
            self._stage_lock.acquire(self.clock, self.settings.retry.deadline)
        with self.committer.paused():
            resume = self.publisher.recover(basename, defer=self.backlog.add)
        self.backlog.aside_bytes = self.stage.aside_bytes()
        if first:
            self.side_files.load()
            self._start("commit", self.committer.run_commits)
            self._start("clean-up", self.committer.run_cleaning)
            self._start("side-files", self.sender.run_sending)
            self._start("spool", self.sender.run_spooling)
        return resume

    def _start(self, name: str, loop: Callable[[], None]) -> None:
        def run() -> None:
            try:
                loop()
            except Exception as error:
                of_bucket = isinstance(error, StoreError) or isinstance(error.__cause__, StoreError)
                if not self.clock.cancelled:
                    self.fail(error, of_bucket and not isinstance(error, WriterConflictError))

        self._threads.append(start_thread(name, run))

    def _deliver(self, event: CheckpointEvent) -> None:
        """On a thread of its own, since a callback may run a whole eval."""
        on_event = self.settings.on_event

        def call() -> None:
            assert on_event is not None
            try:
                on_event(event)
            except Exception:
                logger.exception("on_event raised for a %r event. Training goes on.", event.kind)

        if on_event is not None:
            self._callbacks.submit(call)

    def _describe_backlog(self, steps: list[StagedCheckpoint] | None = None) -> str:
        listed = ", ".join(str(staged.save.step) for staged in steps or self.backlog.steps)
        return f"Steps staged in {self.stage.folder} and not committed: {listed}"
