"""The loops that commit the queue and clean up behind it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Callable, Iterator

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.publish.publisher import CheckpointLost, Publisher
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import FairSemaphore, ThreadPool
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.transfer.upload import Superseded, Uploader

_IDLE_SECONDS = 1.0
_LAST_CLEARING_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class CommitLoop:
    _publisher: Publisher
    _queue: StageQueue
    _uploader: Uploader
    _health: Health
    _clock: Clock
    _disk_work: ThreadPool

    def __post_init__(self) -> None:
        self._committing, self._cleaning = FairSemaphore(self._clock), FairSemaphore(self._clock)
        self.commit_seconds: float | None = None  # From the latest's snapshot to its commit.
        self._has_spent_parts = False
        self._staged_before_loss: float = math.inf

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._committing.take(), self._cleaning.take():
            self._disk_work.wait_until_idle(LIMITED_ELSEWHERE)
            yield

    def run_commits(self) -> None:
        while True:
            wait_until(self._clock, lambda: self._queue.steps, _IDLE_SECONDS, self._clock.check)
            self._clock.check()
            with self._committing.take():
                self._health.committing_since = self._clock.monotonic()
                self.commit_next()
                self._health.committing_since = math.inf

    def run_cleaning(self) -> None:
        """Deletes old checkpoints beside the commits, so that no number of deletes holds one up."""
        clock, more = self._clock, False
        while True:
            idle = 0 if more else _IDLE_SECONDS
            wait_until(clock, lambda: self._has_spent_parts, idle, clock.check)
            with self._cleaning.take():
                self._collect_parts()
                more = not clock.hurried and self._publisher.cleaner.retire_some()

    def commit_next(self) -> None:
        """Commits the most urgent step, or stops short if a newer one comes to be more urgent."""
        staged = self._next()
        if staged and staged.save.step < (self._publisher.committed_step or 0):
            for doomed in self._publisher.superfluous(self._queue.steps):
                if self._queue.claim(doomed):
                    self._publisher.skip(doomed)
                    self._done_with(doomed)
            staged = self._next()
        if staged is None or not self._queue.claim(staged):
            return
        queue = self._queue
        if staged.is_finite:
            self._uploader.give_way(
                staged.save, lambda: queue.sending is staged and self._next() is not staged
            )
        try:
            clear_away = functools.partial(self._clear_away, staged)
            self._publisher.publish(staged, self._queue.confirm, clear_away)
            self._staged_before_loss = math.inf
            if staged.save.step == self._publisher.committed_step:
                self.commit_seconds = max(0.0, self._clock.time() - staged.save.time)
        except Superseded:
            return
        except CheckpointLost as loss:
            self._give_up(staged, loss)
        self._health.last_commit = self._clock.monotonic()
        self._done_with(staged)

    def tidy_up(self, retire: bool) -> None:
        """Cleans up after the last commit. Retired checkpoints do not wait out their grace."""
        self._disk_work.wait_until_idle(_LAST_CLEARING_SECONDS)
        with self._cleaning.take():
            self._collect_parts()
            if retire:
                self._publisher.cleaner.retire(waive_grace=True)

    def _clear_away(self, staged: StagedCheckpoint, remove: Callable[[], None]) -> None:
        """Removes its files in turn with the syncs, so the next is sealed with the right parent."""

        def clear() -> None:
            try:
                remove()
            except OSError as error:
                self._health.fail(error)
                raise
            self._queue.note_leaving(-staged.local_size)
            self._has_spent_parts = True

        self._queue.note_leaving(staged.local_size)
        self._disk_work.submit(clear)

    def _collect_parts(self) -> None:
        if self._has_spent_parts:
            self._has_spent_parts = False
            self._publisher.collect_parts()

    def _next(self) -> StagedCheckpoint | None:
        """Chooses a step. After SIGTERM, one that can finish never yields to one that cannot."""
        chosen = self._queue.next(self._publisher.committed_step, self._clock.hurried)
        sending, progress = self._queue.sending, self._uploader.current
        reach = progress.speed * self._clock.time_left()
        is_ahead = sending and sending.save.step > (self._publisher.committed_step or -1)
        can_finish = sending and is_ahead and sending.local_size - progress.done < reach
        return sending if can_finish and chosen and reach < chosen.local_size else chosen

    def _done_with(self, staged: StagedCheckpoint) -> None:
        self._has_spent_parts = True
        self._queue.remove(staged)

    def _give_up(self, staged: StagedCheckpoint, loss: CheckpointLost) -> None:
        """Drops a lost step. Training goes on, unless what it stages after that is lost too."""
        save = staged.save
        self._publisher.report_lost(staged, loss)
        if save.time >= self._staged_before_loss:
            self._done_with(staged)
            raise CheckpointError(
                f"{loss}, and so was the one before it. Check the disk of "
                f"{save.folder.parents[1]}, and what else deletes files there or under .tfckpt/ "
                "in model_dir. Then restart the job."
            )
        self._staged_before_loss = min(self._staged_before_loss, self._clock.time())
