"""The loops that commit the backlog and clean up behind it."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Callable, Iterator

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint
from tfckpt_hooks.publish.publisher import Publisher, StepLost
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.transfer.upload import Superseded


class Committer:
    def __init__(self, publisher: Publisher, backlog: StageQueue, clock: Clock) -> None:
        self._publisher = publisher
        self._backlog = backlog
        self._clock = clock
        self._committing = threading.Lock()
        self._cleaning = threading.Lock()
        self._parts_left = threading.Event()
        self._staged_before_loss: float = math.inf
        self.last_commit = -math.inf
        self.busy_since = math.inf
        self.on_lost: Callable[[int], None] = lambda step: None
        publisher.uploader.is_superseded = self._is_superseded
        publisher.uploader.on_part = backlog.note_progress

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._committing, self._cleaning:
            yield

    def run_commits(self) -> None:
        while not self._clock.cancelled:
            self._backlog.wait_for(lambda: self._backlog.steps or self._clock.cancelled, 1.0)
            with self._committing:
                self.busy_since = self._clock.monotonic()
                self.commit_next()
                self.busy_since = math.inf

    def run_cleaning(self) -> None:
        """Beside the commits, so that no number of deletes holds one up."""
        more = False
        while not self._clock.cancelled:
            self._parts_left.wait(0 if more else 1.0)
            with self._cleaning:
                self._collect_parts()
                more = not self._clock.hurried and self._publisher.cleaner.retire_some()
            self._clock.sleep(0.001)  # Or the lock would never change hands.

    def commit_next(self) -> None:
        """Or stops short, where a newer step comes to be more urgent."""
        staged = self._next()
        if staged and staged.save.step < (self._publisher.committed_step or 0):
            for doomed in self._publisher.superfluous(self._backlog.steps):
                if self._backlog.claim(doomed):
                    self._publisher.skip(doomed)
                    self._done_with(doomed)
            staged = self._next()
        if staged is None or not self._backlog.claim(staged):
            return
        try:
            self._publisher.publish(staged)
            self._staged_before_loss = math.inf
        except Superseded:
            return
        except StepLost as loss:
            self._give_up(staged, loss)
        self.last_commit = self._clock.monotonic()
        self._backlog.note_progress()
        self._done_with(staged)

    def tidy_up(self, retire: bool) -> None:
        """After the last commit. Retired steps go without waiting out their grace."""
        with self._cleaning:
            self._collect_parts()
            if retire:
                self._publisher.cleaner.retire(waive_grace=True)

    def wake(self) -> None:
        self._backlog.wake()
        self._parts_left.set()

    def _collect_parts(self) -> None:
        if self._parts_left.is_set():
            self._parts_left.clear()
            self._publisher.collect_parts()

    def _next(self) -> StagedCheckpoint | None:
        return self._backlog.next(self._publisher.committed_step, self._clock.hurried)

    def _is_superseded(self, save: SaveAttempt) -> bool:
        sending = self._backlog.sending
        return sending is not None and sending.save is save and self._next() is not sending

    def _done_with(self, staged: StagedCheckpoint) -> None:
        self._parts_left.set()
        self._backlog.remove(staged)

    def _give_up(self, staged: StagedCheckpoint, loss: StepLost) -> None:
        """Training goes on, unless what it stages after a loss is lost too."""
        save, stage = staged.save, self._publisher.stage
        rest = (
            f" What is left of it is in {stage.set_aside(save.folder)}."
            if save.folder.is_dir()
            else ""
        )
        self._publisher.run.journal.tell("lost", f"{loss}.{rest}", step=save.step)
        self.on_lost(save.step)
        if save.time >= self._staged_before_loss:
            self._done_with(staged)
            raise CheckpointError(
                f"{loss}, and so was the one before it. Check the disk of {stage.folder}, and what "
                "else deletes files there or under .tfckpt/ in model_dir. Then restart the job."
            )
        self._staged_before_loss = min(self._staged_before_loss, self._clock.time())
