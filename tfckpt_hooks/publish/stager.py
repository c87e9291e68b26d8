"""Takes a step into the stage, within the room that the disk and the settings allow."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, NamedTuple

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedFile
from tfckpt_hooks.policy.pacing import part_size
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Patience
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.disk import is_disk_full

_POLL = 0.1


class Job(NamedTuple):
    """One step to stage. `fill` writes its shards, and may be called again if the disk is full."""

    prefix: str
    step: int
    time: float
    shard_count: int
    tensor_bytes: int
    other_bytes: int  # At least the size of the index and the meta graph.
    meta_graph: bytes | None
    fill: Callable[[PendingCheckpoint], None]
    check: Callable[[], None]  # Raises once the step can no longer be staged.


class Stager:
    def __init__(self, writer: BackgroundPublisher) -> None:
        self._writer = writer
        self.waiting_for_room = False

    def stage(self, job: Job) -> None:
        """Blocks until the step is safe on disk and queued. One call at a time."""
        patience = self._room_patience(job)
        with self._writer.stage.explaining_errors():
            if not self._writer.stage.side.is_dir():  # Someone has deleted the stage.
                self._writer.stage.create()
            while not self._try_to_stage(job):
                patience.check()
                if not self._writer.backlog.drop_one(job.tensor_bytes + job.other_bytes):
                    self._wait_for_room(job, patience, self._after_pause_or_commit())

    def _try_to_stage(self, job: Job) -> bool:
        """False if the disk filled up under it."""
        rate = self._writer.settings.rate
        size = part_size(job.tensor_bytes, rate.max_concurrency, rate.bytes_per_second)
        save = self._writer.publisher.new_save(job.prefix, job.step, job.time, size)
        reserve = functools.partial(self._reserve, job)
        syncer = ThreadPool(1, "sync")
        try:
            reserve(job.other_bytes, to_follow=job.tensor_bytes)
            disk = self._writer.stage.disk
            pending = PendingCheckpoint(
                save, job.shard_count, disk, reserve, self._upload_early, syncer
            )
            job.fill(pending)
            staged = pending.seal(self._writer.publisher.run.ownership.run_id, job.meta_graph)
        except BaseException as error:
            self._writer.publisher.uploader.forget(save)
            with contextlib.suppress(OSError):
                self._writer.stage.discard(save.folder)
            self._writer.backlog.cancel_reservation()
            if is_disk_full(error):
                return False
            raise
        finally:
            syncer.close(timeout=0)
        seconds = max(0.0, self._writer.clock.time() - job.time)
        message = (
            f"step {job.step} staged: {format_size(staged.size)} in {format_seconds(seconds)}, "
            f"{len(self._writer.backlog.steps)} more ahead of it in the queue."
        )
        details = {"step": job.step, "path": str(save.folder), "size": staged.size}
        self._writer.journal.tell("staged", message, seconds=seconds, **details)
        self._writer.backlog.add(staged)
        return True

    def _upload_early(self, save: SaveAttempt, file: StagedFile) -> None:
        if not self._writer.backlog.steps and not self._writer.failure:
            self._writer.publisher.uploader.start(save, file)

    def _reserve(self, job: Job, size: int, to_follow: int = 0) -> None:
        reserve = functools.partial(self._writer.backlog.try_reserve, size, to_follow)
        if not reserve():
            self._wait_for_room(job, self._room_patience(job), reserve)

    def _after_pause_or_commit(self) -> Callable[[], bool]:
        steps = self._writer.backlog.steps
        again = self._writer.clock.monotonic() + min(self._writer.settings.retry.max_delay, 10)
        return lambda: (
            self._writer.backlog.steps != steps or self._writer.clock.monotonic() >= again
        )

    def _room_patience(self, job: Job) -> Patience:
        def describe() -> str:
            needed = format_size(job.tensor_bytes + job.other_bytes)
            return f"step {job.step} needs {needed}, and {self._writer.backlog.describe_room()}"

        return Patience(
            self._writer.clock,
            self._writer.settings.retry.deadline,
            describe,
            self._writer.last_progress,
        )

    def _wait_for_room(self, job: Job, patience: Patience, has_room: Callable[[], bool]) -> None:
        logger.warning(
            "The stage is full, so step %d waits, and training pauses for it: %s.",
            job.step,
            self._writer.backlog.describe_room(),
        )
        self.waiting_for_room = True
        try:
            while not self._writer.backlog.wait_for(has_room, _POLL):
                job.check()
                self._writer.check()
                patience.check()
        finally:
            self.waiting_for_room = False
