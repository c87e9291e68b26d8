"""Takes a checkpoint into the stage, within the room that the disk and the settings allow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Callable, NamedTuple, Sequence

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint, StagedFile
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.formats.state import UnscheduledSave
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, StallLimit, wait_until
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import is_disk_full
from tfckpt_hooks.transfer.upload import Uploader

_LOOK_LIMIT = 5.0


class StagingRequest(NamedTuple):
    """A checkpoint to stage. `fill` writes its segments, and again if the disk was full."""

    prefix: str
    step: int
    time: float
    segments: Sequence[SegmentId]
    tensor_bytes: int
    other_bytes: int  # At least the size of the index and the meta graph.
    meta_graph: bytes | None
    fill: Callable[[PendingCheckpoint], bool]  # Returns whether the weights are finite.
    check: Callable[[], None]  # Raises once it can no longer be staged.
    unscheduled: UnscheduledSave | None = None
    needs_room_for_tensors: bool = True


@dataclasses.dataclass(eq=False)
class Stager:
    """Stages one checkpoint at a time, and waits for room where it must."""

    _connection: Connection
    _stage: Stage
    _queue: StageQueue
    _uploader: Uploader
    _health: Health
    _disk_work: ThreadPool

    def __post_init__(self) -> None:
        self._looked_for_room = -math.inf
        self._clock, self._rng = self._connection.clock, self._connection.rng
        self._retry, self._pacer = self._connection.retry, self._connection.pacer

    @property
    def waiting_for_room(self) -> bool:
        """Whether a step waits for room, as against a disk that hangs when asked for its room."""
        return self._clock.monotonic() - self._looked_for_room < _LOOK_LIMIT

    def stage(self, request: StagingRequest, run_id: str) -> None:
        """Stages a step, and returns once the disk or the bucket has it. One call at a time."""
        limit = self._room_limit(request)
        with self._stage.explaining_errors():
            self._stage.create_if_deleted()
            while not self._try_to_stage(request, run_id):
                limit.check()
                if not self._queue.drop_one(request.tensor_bytes + request.other_bytes):
                    self._wait_for_room(request, limit, self._after_pause_or_commit())

    def _try_to_stage(self, request: StagingRequest, run_id: str) -> bool:
        """Stages it, or returns False if the disk fills up under it."""
        stage, step, size = self._stage, request.step, self._pacer.part_size(request.tensor_bytes)
        save = stage.new_save(request.prefix, step, new_id(self._rng), request.time, size)
        save = save._replace(unscheduled=request.unscheduled)
        reserve = functools.partial(self._reserve, request)
        try:
            reserve(request.other_bytes, to_follow=request.tensor_bytes)
            pending = PendingCheckpoint(
                save, request.segments, stage.disk, reserve, self._upload_early, self._disk_work
            )
            is_finite = request.fill(pending)
            staged = pending.complete(run_id, request.meta_graph, is_finite)
            if not is_finite:
                self._disk_work.results([pending.begin_sealing(staged)])
        except BaseException as error:
            self._uploader.forget(save)
            with contextlib.suppress(OSError):
                stage.discard(save.folder)
            self._queue.cancel_reservation()
            if is_disk_full(error):
                return False
            raise
        if is_finite:
            self._seal_or_commit(pending, staged)
        else:
            self._queue.add(staged)
        return True

    def _seal_or_commit(self, pending: PendingCheckpoint, staged: StagedCheckpoint) -> None:
        """Waits for the seal or the commit, whichever is first. The disk may be slow."""
        clock, queue, sealing = self._clock, self._queue, pending.begin_sealing(staged)
        sealing.add_done_callback(lambda _: clock.wake())
        queue.add(staged, is_sealed=False)

        def has_left() -> bool:
            return staged not in queue.steps

        wait_until(clock, lambda: sealing.done() or has_left(), LIMITED_ELSEWHERE)
        if has_left():
            pending.stop_syncing()
        elif is_disk_full(sealing.exception()):
            logger.warning("The stage is full, so step %d waits for its commit.", staged.save.step)
            wait_until(clock, has_left, LIMITED_ELSEWHERE, self._health.check, clock.check)
        else:
            sealing.result()
            queue.confirm(staged)

    def _upload_early(self, save: SaveAttempt, file: StagedFile) -> None:
        if not self._queue.steps and not self._health.failure:
            self._uploader.start(save, file)

    def _reserve(self, request: StagingRequest, size: int, to_follow: int = 0) -> None:
        whole = request.tensor_bytes + request.other_bytes
        is_essential = not (request.needs_room_for_tensors or self._queue.could_fit(whole))
        reserve = functools.partial(self._queue.try_reserve, size, to_follow, is_essential)
        if not reserve():
            self._wait_for_room(request, self._room_limit(request), reserve)

    def _after_pause_or_commit(self) -> Callable[[], bool]:
        steps, again = self._queue.steps, self._clock.monotonic() + min(self._retry.max_delay, 10)
        return lambda: self._queue.steps != steps or self._clock.monotonic() >= again

    def _room_limit(self, request: StagingRequest) -> StallLimit:
        def describe() -> str:
            needed = format_size(request.tensor_bytes + request.other_bytes)
            return f"step {request.step} needs {needed}, and {self._queue.describe_room()}"

        return StallLimit(self._clock, self._retry.deadline, describe, self._health.last_progress)

    def _wait_for_room(
        self, request: StagingRequest, limit: StallLimit, has_room: Callable[[], bool]
    ) -> None:
        logger.warning(
            "The stage is full, so step %d waits, and training pauses for it: %s.",
            request.step,
            self._queue.describe_room(),
        )

        def look() -> bool:
            self._looked_for_room = self._clock.monotonic()
            return has_room()

        try:
            wait_until(self._clock, look, limit, request.check, self._health.check)
        finally:
            self._looked_for_room = -math.inf
