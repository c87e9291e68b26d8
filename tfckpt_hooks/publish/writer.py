"""Runs the publisher in the background for one `train()` call."""

from __future__ import annotations

import math
import random
import threading
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.backlog import Backlog
from tfckpt_hooks.publish.journal import Journal
from tfckpt_hooks.publish.patience import Patience
from tfckpt_hooks.publish.publisher import Publisher, Resume
from tfckpt_hooks.publish.settings import WriterSettings
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.publish.stage import Stage, stage_folder
from tfckpt_hooks.publish.stage_lock import StageLock
from tfckpt_hooks.publish.workers import Workers, in_background, is_done, join, start_thread
from tfckpt_hooks.records import CheckpointEvent, CheckpointStatus
from tfckpt_hooks.storage.clock import Cancelled, Clock
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, open_store
from tfckpt_hooks.storage.store import StoreError

_SIDE_FILE_INTERVAL = 30.0
_SPOOL_INTERVAL = 10.0
_OWNER_CHECK_INTERVAL = 5.0
_LAST_SIDE_FILES_LIMIT = 300.0
_LAST_SPOOL_LIMIT = 30.0
_POLL = 0.1
_JOIN_LIMIT = 2.0


class Writer:
    """One thread commits steps and deletes old ones; two more send and spool side files.

    A failure stops the commits, and is kept in `failure` for the training thread to raise.
    """

    def __init__(
        self, location: Location, settings: WriterSettings, disk: Disk | None = None
    ) -> None:
        self.location = location
        self.settings = settings
        self.clock = Clock()
        self.failure: CheckpointError | None = None
        self.journal = Journal(self.clock, self._deliver)
        self.stage = Stage(stage_folder(settings.staging_dir, location), disk or Disk())
        self.store = open_store(
            location, settings.retry, settings.rate, self.clock, settings.user_project
        )
        # More threads than connections, so that one that is backing off leaves none idle.
        self._workers = Workers(2 * settings.rate.max_concurrency, "upload", low_priority=True)
        self._callbacks = Workers(1, "on-event")
        self.publisher = Publisher(
            self.store,
            self.stage,
            settings.retry,
            settings.retire_grace,
            self.clock,
            random.Random(),  # Our own, since training code often seeds the shared one.
            self._workers,
            self.journal,
        )
        self.backlog = Backlog(self.stage, settings, self.journal)
        self.side_files = SideFiles(
            self.publisher.run, self.stage, self.backlog.try_charge_side_file
        )
        self._stage_lock = StageLock(self.stage.lock_file)
        self._run_lock = threading.Lock()  # Held by whoever changes the run's steps.
        self._threads: list[threading.Thread] = []
        self._side_files_due = threading.Event()
        self._last_commit = -math.inf
        self._closing = False

    def recover(self, basename: str | None) -> Resume:
        """Call before every session. It first commits what is staged, waiting out any outage."""
        if self._threads:
            self.drain(self.settings.retry.deadline)
        try:
            with self._run_lock, self.stage.explaining_errors():
                resume = self.publisher.recover(basename) if self._threads else self._open(basename)
                self.backlog.aside_bytes = self.stage.aside_bytes()
                return resume
        except StoreError as error:
            raise CheckpointError(f"Cannot open the run in {self.location}: {error}.") from error

    def drain(self, limit: float, timeout: float = math.inf) -> bool:
        """Waits for every staged step's commit. Raises after `limit` seconds without progress."""
        give_up = self.clock.monotonic() + timeout
        patience = Patience(self.clock, limit, self._describe_backlog, self.last_progress)
        while not self.backlog.wait_for(lambda: self.failure or not self.backlog.steps, _POLL):
            if self.clock.monotonic() >= give_up:
                return False
            # At the deadline the commit gives up by itself, and can say more about why.
            if limit < self.settings.retry.deadline:
                patience.check()
            self.clock.check()
        self.check()
        return True

    def tidy_up(self) -> None:
        """After the last commit: deletes retired steps without waiting out their grace."""
        with self._run_lock:
            self.publisher.cleaner.retire(waive_grace=True)

    def send_side_files(self, limit: float = 0) -> None:
        """Sends them now, and waits up to `limit` for that."""
        give_up = self.clock.monotonic() + min(limit, _LAST_SIDE_FILES_LIMIT)
        self._side_files_due.set()
        while self.side_files.has_unsent and not self.failure and self.clock.monotonic() < give_up:
            self._side_files_due.set()
            self.clock.sleep(0.05)

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, CheckpointError):
            cause, error = error, CheckpointError(f"The checkpoint writer failed: {error!r}")
            error.__cause__ = cause
        if self.failure is None and not isinstance(error, Cancelled):
            self.failure = error
            self.journal.tell("failed", str(error))
            self.backlog.wake()

    def status(self) -> CheckpointStatus:
        steps = [staged.save.step for staged in self.backlog.steps]
        committed, transfer = self.publisher.committed_step, self.publisher.uploader.current
        return CheckpointStatus(
            committed_step=committed,
            pending_steps=tuple(step for step in steps if committed is None or step > committed),
            staged_bytes=self.backlog.staged_bytes,
            upload_bytes_per_second=transfer.speed if transfer else 0.0,
            retries=self.journal.retries,
            error=str(self.failure) if self.failure else None,
        )

    def last_progress(self) -> float:
        transfer = self.publisher.uploader.current
        last_part = transfer.last_progress if transfer else -math.inf
        return max(self._last_commit, last_part, self.store.last_sent)

    def close(self) -> None:
        """Stops at once. What is not committed stays in the stage."""
        self._closing = True
        self.clock.cancel()
        self.store.close()
        self._side_files_due.set()
        self.backlog.wake()
        for thread in self._threads:
            join(thread, _JOIN_LIMIT)
        self._workers.close(_JOIN_LIMIT)
        if self._threads and self.side_files.has_unsent:
            is_done(in_background("spool", self.side_files.spool), _LAST_SPOOL_LIMIT)
            logger.warning("Some summaries are still in %s, for the next start.", self.stage.side)
        self.report_uncommitted()
        self._stage_lock.release()

    def report_uncommitted(self) -> None:
        if self.backlog.steps:
            logger.warning(
                "%s. A restart, or `tfckpt push`, commits them unless the run has moved on.",
                self._describe_backlog(),
            )

    def finish_callbacks(self, limit: float) -> None:
        if not self._callbacks.close(limit):
            logger.warning("on_event is still running after %s.", format_seconds(limit))

    def _open(self, basename: str | None) -> Resume:
        self.stage.create()
        self.publisher.check_access()
        self._stage_lock.acquire(self.clock, self.settings.retry.deadline)
        resume = self.publisher.recover(basename)
        self.side_files.load()
        self._start("commit", self._commit_loop)
        self._start("side-files", self._side_file_loop)
        self._start("spool", self._spool_loop)
        return resume

    def _commit_loop(self) -> None:
        while not self._closing and not self.failure:
            self.backlog.wait_for(lambda: self.backlog.steps or self._closing, 1.0)
            with self._run_lock:
                for staged in self.backlog.steps[:1]:
                    self.publisher.publish(staged)
                    self._last_commit = self.clock.monotonic()
                    self.backlog.remove(staged)
                    self.publisher.collect_parts()
                self.publisher.cleaner.retire()

    def _side_file_loop(self) -> None:
        last_sent = -math.inf
        while not self._closing:
            try:
                due = self.clock.monotonic() - last_sent >= _SIDE_FILE_INTERVAL
                if due or self._side_files_due.is_set():
                    self._side_files_due.clear()
                    last_sent = self.clock.monotonic()
                    self.side_files.send()
                elif not self._side_files_due.wait(_OWNER_CHECK_INTERVAL):
                    self.publisher.run.ownership.confirm()
            except (Cancelled, WriterConflictError):
                raise
            except (CheckpointError, OSError) as error:
                logger.warning("Summaries are not sent yet: %s. Will try again.", error)
                self.clock.sleep(_OWNER_CHECK_INTERVAL)

    def _spool_loop(self) -> None:
        """Apart from the others, since a disk can hang as well as a bucket."""
        while True:
            self.clock.sleep(_SPOOL_INTERVAL)
            self.side_files.spool()

    def _start(self, name: str, loop: Callable[[], None]) -> None:
        def run() -> None:
            try:
                loop()
            except Exception as error:
                if not self._closing:
                    self.fail(error)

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

    def _describe_backlog(self) -> str:
        steps = ", ".join(str(staged.save.step) for staged in self.backlog.steps)
        return f"Steps staged in {self.stage.folder} and not committed: {steps}"
