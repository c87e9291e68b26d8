"""Runs the publisher on threads, for one `train()` call."""

from __future__ import annotations

import functools
import math
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

from tfckpt_hooks.errors import CheckpointError, StoreError, WriterConflictError
from tfckpt_hooks.events import CheckpointStatus, logger
from tfckpt_hooks.formats.manifest import MANIFEST, StagedCheckpoint
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish.commit_loop import CommitLoop
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.recoverer import Recoverer, Recovery, RecoveryPreview
from tfckpt_hooks.publish.side_files import SideFiles, SideFileSender
from tfckpt_hooks.publish.stager import Stager
from tfckpt_hooks.run.reader import reader_of
from tfckpt_hooks.runtime.threads import ThreadPool, in_background
from tfckpt_hooks.runtime.waiting import StallLimit, Stuck, ticks, wait_until
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import JOIN_LIMIT, Connection
from tfckpt_hooks.transfer.upload import Uploader

T = TypeVar("T")
_PROGRESS_INTERVAL = 30.0
_STAT_LIMIT = 0.5


class BackgroundPublisher:
    """Builds the parts between a snapshot and the bucket, and runs their threads from `recover` on.

    With no `disk_threads`, callers do the disk's work.
    """

    def __init__(
        self,
        connection: Connection,
        stage: Stage,
        queue: StageQueue,
        deleters: ThreadPool,
        retire_grace: float,
        disk_threads: int = 1,
    ) -> None:
        clock, events, retry = connection.clock, connection.events, connection.retry

        def describe_hang() -> str:
            return f"{queue.describe()}. Check that disk and {connection.location}, and restart."

        self._location, self._retry = connection.location, retry
        self._clock, self._bucket = clock, connection.health
        self._disk_work = ThreadPool(clock, disk_threads, "disk")
        self._loops: list[Future[None]] = []
        self._task: Future[Any] | None = None
        self.stage, self.queue, self.reader = stage, queue, reader_of(connection)
        self.uploader = uploader = Uploader(connection.store, connection.pool, clock)
        self.publisher = Publisher(connection, self.reader, uploader, stage, retire_grace, deleters)
        self.recoverer = Recoverer(connection, self.reader, stage, self.publisher)
        self.health = Health(clock, events, retry.deadline, uploader.last_sign, describe_hang)
        self.stager = Stager(connection, stage, queue, uploader, self.health, self._disk_work)
        self.commits = CommitLoop(
            self.publisher, queue, uploader, self.health, clock, self._disk_work
        )
        confirm_ownership = self.publisher.confirm_ownership
        files = SideFiles(connection, stage, confirm_ownership, queue.try_charge_side_file)
        self.sender = SideFileSender(files, clock, confirm_ownership, self.health)

    def look(self, basename: str | None = None) -> RecoveryPreview:
        """Returns what `recover` would find. It takes nothing over, and waits out any outage."""
        return self._open_run(lambda: self.recoverer.look(basename, not self.stage.is_in_use()))

    def recover(self, basename: str | None) -> Recovery:
        """Commits the newest staged step, despite any outage. Call it after `look`."""
        if self._loops:
            self.drain()
        return self._open_run(functools.partial(self._recover, basename))

    def drain(self, idle_limit: float = math.inf, timeout: float = math.inf) -> bool:
        """Waits for the steps staged so far. Raises after `idle_limit` without progress."""
        clock, queue, health = self._clock, self.queue, self.health
        give_up, awaited = clock.monotonic() + timeout, {staged.save.id for staged in queue.steps}
        seconds = idle_limit if idle_limit < self._retry.deadline else math.inf  # See `Health`.

        def is_drained() -> bool:
            return awaited.isdisjoint(staged.save.id for staged in queue.steps)

        limit = StallLimit(clock, seconds, queue.describe, health.last_progress)
        wait_until(clock, lambda: is_drained() or clock.monotonic() >= give_up, limit, health.check)
        health.check()
        return is_drained()

    def make_latest_regular(self) -> None:
        """Has the latest count as a regular save. Call it once the queue is drained."""
        self._open_run(self.publisher.make_latest_regular)

    def tidy_up(self, limit: float | None = None) -> None:
        """Deletes what the last commit left. With a `limit`, only parts, and for that long."""
        if not self._loops or self.health.failure:
            return
        tidy = functools.partial(self.commits.tidy_up, retire=limit is None)
        if limit is not None:
            wait_until(self._clock, in_background(self._clock, "tidy", tidy).done, limit)
            return
        try:
            self._despite_hangs("old checkpoints are being deleted", tidy)
        except Stuck as error:
            logger.warning("%s The next job deletes them.", error)

    def status(self) -> CheckpointStatus:
        steps = {staged.save.step for staged in self.queue.steps if staged.is_finite}
        failure = self.health.failure
        return CheckpointStatus(
            committed_step=self.publisher.committed_step,
            pending_steps=tuple(sorted(steps and steps - self.publisher.listed_steps())),
            staged_bytes=self.queue.staged_bytes,
            upload_bytes_per_second=self.uploader.current.speed,
            retries=self._bucket.retries,
            error=str(failure) if failure else None,
        )

    def close(self) -> None:
        """Ends the threads, once the connection is closed. What is staged stays in the stage."""
        threads = [*self._loops, *filter(None, [self._task])]
        wait_until(self._clock, lambda: all(thread.done() for thread in threads), JOIN_LIMIT)
        if self._loops:
            self.sender.leave_the_rest_in_the_stage()
        self.report_uncommitted()
        # Last in line, so that no slow write of this job's lands among the next job's.
        wait_until(self._clock, self._disk_work.submit(self.stage.unlock).done, JOIN_LIMIT)

    def surviving_steps(self) -> list[StagedCheckpoint]:
        """Returns the queued steps that nobody has deleted, or all if the disk hangs."""
        steps = [staged for staged in self.queue.sealed_steps if staged.is_finite]
        found = in_background(
            self._clock, "stat", lambda: [s for s in steps if s.save.path_of(MANIFEST).exists()]
        )
        is_known = wait_until(self._clock, found.done, _STAT_LIMIT) and not found.exception()
        return found.result() if is_known else list(steps)

    def report_uncommitted(self) -> None:
        surviving, pending = self.surviving_steps(), self.status().pending_steps
        sealed = {staged.save.step for staged in self.queue.sealed_steps}
        gone = sorted(sealed.intersection(pending) - {staged.save.step for staged in surviving})
        if gone:
            listed = ", ".join(map(str, gone))
            logger.error("Lost, as they were deleted from %s: %s.", self.stage.folder, listed)
        for save in (staged.save for staged in self.queue.steps if not staged.is_finite):
            logger.warning("The non-finite step %d is only in %s.", save.step, save.folder)
        if surviving:
            logger.warning(
                "%s. A restart, or `tfckpt push`, commits them unless the run has moved on.",
                self.queue.describe(surviving),
            )

    def _open_run(self, task: Callable[[], T]) -> T:
        doing = f"{self._location} and {self.stage.folder} are being read"
        try:
            with self.stage.explaining_errors():
                return self._despite_hangs(doing, task)
        except StoreError as error:
            raise CheckpointError(f"Cannot open the run in {self._location}: {error}.") from error

    def _despite_hangs(self, doing: str, task: Callable[[], T]) -> T:
        """Runs a task on a thread that can be left behind, as a mount can hold a read for ever."""

        def last_progress() -> float:
            return max(self._bucket.replies.last_advance, self.health.last_progress())

        limit = StallLimit(self._clock, self.health.hang_limit, lambda: doing, last_progress)
        future = in_background(self._clock, "recover", task)
        self._task = future
        wait_until(self._clock, future.done, limit)
        return future.result()

    def _recover(self, basename: str | None) -> Recovery:
        first = not self._loops
        if first:
            self.stage.create()
            self.publisher.take_over()
            self.stage.lock(self._clock, self._retry.deadline)
        with self.commits.paused():
            recovery = self.recoverer.recover(basename, defer=self.queue.add)
        self.queue.aside_bytes = self.stage.aside_bytes()
        if first:
            self.sender.take_on_what_was_left()
            self._start("commit", self.commits.run_commits)
            self._start("clean-up", self.commits.run_cleaning)
            self._start("side-files", self.sender.run_sending)
            self._start("spool", self.sender.run_spooling)
            self._start("progress", self._run_reporting)
        return recovery

    def _start(self, name: str, loop: Callable[[], None]) -> None:
        def run() -> None:
            try:
                loop()
            except Exception as error:
                # After a takeover too, since the job that took over may be a bad launch.
                of_bucket = (StoreError, WriterConflictError)
                can_stage = isinstance(error, of_bucket) or isinstance(error.__cause__, of_bucket)
                if not self._clock.cancelled:
                    self.health.fail(error, can_stage)

        self._loops.append(in_background(self._clock, name, run))

    def _run_reporting(self) -> None:
        for _ in ticks(self._clock, _PROGRESS_INTERVAL):
            sending, progress = self.queue.sending, self.uploader.current
            now = self._clock.monotonic()
            if sending is None or now - self.health.committing_since < _PROGRESS_INTERVAL:
                continue
            total, idle = sending.local_size, now - progress.last_advance
            left, speed = max(0, total - progress.done), progress.speed
            if speed and idle < _PROGRESS_INTERVAL:
                pace = f"{format_size(speed)}/s, {format_seconds(left / speed)} left"
            else:
                pace = f"no part has arrived for {format_seconds(idle)}"
            sent = f"{format_size(total - left)} of {format_size(total)}, {pace}"
            step, others = sending.save.step, len(self.queue.steps) - 1
            logger.info("step %d is uploading: %s; %d more waiting.", step, sent, others)
