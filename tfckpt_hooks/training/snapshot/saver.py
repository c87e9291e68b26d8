"""What stands in for `Saver.save`: take the snapshot, and stage it in the background."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import StagedStepLost, logger
from tfckpt_hooks.formats.manifest import SaveAttempt
from tfckpt_hooks.formats.state import UnscheduledSave
from tfckpt_hooks.policy.units import format_seconds, some_of
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.stager import StagingRequest
from tfckpt_hooks.runtime.threads import in_background, yield_to_training
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, Stuck, wait_until
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.routes.base import Route
from tfckpt_hooks.training.snapshot.snapshot import InputFailed, Phase, Snapshot, SnapshotLost
from tfckpt_hooks.training.snapshot.stalls import StallDetector

if TYPE_CHECKING:
    from tfckpt_hooks.training.snapshot.graph import SnapshotGraph

_ABANDON_WAIT, _BRIEF_ABANDON_WAIT = 10.0, 0.1
_MAX_LOSSES_IN_A_ROW = 2  # In one session. Training on would put ever more steps at risk.
_SESSION_ENDED = "its session ended first"


class _Taken(NamedTuple):
    snapshot: Snapshot
    prefix: str
    time: float
    unscheduled: UnscheduledSave | None


@dataclasses.dataclass(eq=False)
class SnapshotSaver:
    """Takes and stages snapshots, one at a time: the next waits until this one is staged."""

    _graph: SnapshotGraph
    _route: Route
    _background: BackgroundPublisher
    _connection: Connection
    _progress: JobProgress

    def __post_init__(self) -> None:
        self.last_step: int | None = None  # Restored, or saved and not lost.
        self.last_was_lost = False
        self.stuck: CheckpointError | None = None
        self.unscheduled: UnscheduledSave | None = None  # Set while a save is out of turn.
        self.staging_seconds = self.saved_at = 0.0
        self._exempt: frozenset[str] = frozenset()  # Not finite when the session began.
        self._clock, self._events = self._connection.clock, self._connection.events
        self._health, self._stager = self._background.health, self._background.stager
        deadline, folder = self._connection.retry.deadline, self._background.stage.steps
        self._stalls = StallDetector(self._clock, deadline, self._graph.shards, folder)
        self._snapshot: Snapshot | None = None
        self._staging: Future[None] | None = None
        self._spare: _Taken | None = None
        self._paused_at = math.nan
        self._losses_in_a_row = 0
        self._silent_hosts: Callable[[], list[str]] = list  # Of the current session.
        self._events.subscribe(StagedStepLost, self._forget)

    @property
    def is_saving(self) -> bool:
        return self._snapshot is not None

    @property
    def has_a_snapshot(self) -> bool:
        return self.is_saving or self._spare is not None

    @property
    def is_host_writing(self) -> bool:
        return self._route.is_writing

    def is_saving_still(self) -> bool:
        """Returns whether a save is in flight, and raises once it is stuck."""
        if self.stuck:
            raise self.stuck
        return self.is_saving

    def must_stop(self) -> bool:
        return self.stuck is not None or self._clock.cancelled

    def require_finite(self) -> None:
        if self._progress.diverged:
            raise self._progress.diverged

    def start_session(self, restored: int | None, silent_hosts: Callable[[], list[str]]) -> None:
        self.require_finite()
        self.saved_at = self._clock.monotonic()
        self.last_step, self.last_was_lost = restored, False
        self._losses_in_a_row = 0
        self._silent_hosts = silent_hosts

    def warm_up(self, session: Any, step: int) -> None:
        """Makes a save's allocations and graph passes now, as the first may be SIGTERM's."""
        snapshot = self._snapshot = Snapshot(session, step, self._clock)
        try:
            self._graph.take(session)
            self._graph.warm_up(snapshot)
            with contextlib.suppress(SnapshotLost):  # The first step will find that out too.
                self._find_diverged(snapshot)
        finally:
            self._snapshot = None

    def begin_pause(self, session: Any, step: int) -> Snapshot | None:
        """Begins a save, before other listeners prepare the variables, so their hangs are seen."""
        if step == self.last_step:
            return None
        if self.last_step is not None and step < self.last_step:
            raise CheckpointError(
                f"The global step went back from {self.last_step} to {step}, and a checkpoint is "
                "never rewritten. To go back, use `tfckpt repair --step` or a new model_dir."
            )
        snapshot = self._snapshot
        if snapshot is None or (snapshot.step, snapshot.phase) != (step, Phase.TAKING):
            self._paused_at = self._clock.monotonic()
            self.let_go_of_the_snapshot()
            self._check()
            self.require_finite()
            snapshot = self._snapshot = Snapshot(session, step, self._clock)
        return snapshot

    def save(self, session: Any, prefix: str, step: int) -> None:
        snapshot = self.begin_pause(session, step)
        if snapshot is None:
            return
        snapshot.measures = self._graph.take(session)
        self._begin_staging(_Taken(snapshot, prefix, self._clock.time(), self.unscheduled))
        if not self._graph.copies:
            self.wait_until_staged()
        pause = self._progress.pause = self._clock.monotonic() - self._paused_at
        kept = " saved to memory;" if self._graph.copies else ":"
        message = f"step {step}{kept} training paused for {format_seconds(pause)}."
        self._events.tell("snapshot", message, step=step, seconds=pause)

    def take_spare(
        self,
        session: Any,
        prefix: str,
        step: int,
        unscheduled: UnscheduledSave,
        prepare: Callable[[Any], None],
    ) -> None:
        """Takes a snapshot that stays in memory, unless `stage_spare` comes before the next."""
        self.let_go_of_the_snapshot()
        prepare(session)
        snapshot = Snapshot(session, step, self._clock)
        snapshot.measures = self._graph.take(session)
        self._spare = _Taken(snapshot, prefix, self._clock.time(), unscheduled)

    def stage_spare(self, reason: str) -> None:
        """Begins to stage the spare snapshot, if there is one."""
        spare, self._spare = self._spare, None
        if spare and self._health.can_stage and not self._progress.diverged:
            step, self._snapshot = spare.snapshot.step, spare.snapshot
            message = f"step {step} is saved from a spare snapshot, since {reason}."
            self._events.tell("snapshot", message, step=step, seconds=0.0)
            self._begin_staging(spare)

    def let_go_of_the_snapshot(self) -> None:
        """Waits until the snapshot's memory may be overwritten, and drops a spare."""
        self._spare = None
        self.wait_until_staged()

    def wait_until_staged(self, timeout: float = LIMITED_ELSEWHERE) -> bool:
        """Returns whether the staging ended in time. `supervise` bounds this wait."""
        clock, staging, snapshot = self._clock, self._staging, self._snapshot
        if snapshot and snapshot.phase is not Phase.TAKING:
            snapshot.awaited = True
        return not staging or wait_until(clock, staging.done, timeout, self._check, clock.check)

    def session_ending(self, idle_limit: float) -> None:
        """Gives the staging its last chance, for as long as it makes progress."""
        snapshot, began = self._snapshot, self._clock.monotonic()
        if snapshot is None:
            return
        snapshot.awaited, snapshot.idle_limit = True, idle_limit

        def is_over() -> bool:
            return self._snapshot is not snapshot or snapshot.phase is Phase.TAKING

        def is_hopeless() -> bool:
            now, progress = self._clock.monotonic(), snapshot.last_progress
            if self._stager.waiting_for_room:
                progress = self._health.last_progress()
            elif snapshot.phase is Phase.SYNCING or self._route.is_local:
                progress = now  # Our own disk is trusted as far as `supervise` allows.
            return self.must_stop() or now - max(began, progress) > idle_limit

        wait_until(self._clock, lambda: is_over() or is_hopeless(), LIMITED_ELSEWHERE)
        if not is_over():
            snapshot.abandon(_SESSION_ENDED)

    def session_ended(self) -> None:
        staging, snapshot = self._staging, self._snapshot
        limit = _BRIEF_ABANDON_WAIT if self.must_stop() else _ABANDON_WAIT
        if snapshot and staging and not wait_until(self._clock, staging.done, limit):
            self._report_lost(snapshot, _SESSION_ENDED)
        self._snapshot = self._staging = self._spare = self._progress.staging_step = None

    def give_up(self, reason: str) -> None:
        """Reports the snapshot in flight as lost, without waiting for anything."""
        snapshot = self._snapshot
        if snapshot:
            snapshot.abandon(reason)
            self._report_lost(snapshot, reason)

    def supervise(self) -> None:
        """Reports a slow save, and gives it up at the deadline. Call it every second or so."""
        snapshot = None if self.stuck else self._snapshot
        if snapshot and self._stager.waiting_for_room:  # That has its own reports and limit.
            snapshot.note_progress()
            snapshot = None
        try:
            self._stalls.check(snapshot, self._silent_hosts)
        except Stuck as error:
            assert snapshot is not None
            self._health.fail(CheckpointError(f"{error} Check that host, then restart the job."))
            self.stuck = self._health.failure
            snapshot.abandon("it was stuck")

    def _forget(self, lost: StagedStepLost) -> None:
        """Lets a step be saved again, since it was lost after it was staged."""
        if lost.step == self.last_step:
            self.last_step, self.last_was_lost = None, True

    def _check(self) -> None:
        """Raises a failure that stops the staging. The bucket's does not."""
        if not self._health.can_stage:
            self._health.check()

    def _begin_staging(self, taken: _Taken) -> None:
        taken.snapshot.enter(Phase.STAGING)
        self.last_step, self.last_was_lost = taken.snapshot.step, False
        self._progress.staging_step = taken.snapshot.step
        self.saved_at = self._clock.monotonic()
        self._staging = in_background(self._clock, "stage", functools.partial(self._stage, taken))

    def _stage(self, taken: _Taken) -> None:
        graph, snapshot = self._graph, taken.snapshot

        def fill(pending: PendingCheckpoint) -> bool:
            snapshot.enter(Phase.STAGING)
            graph.prepare(pending, snapshot)
            found = in_background(self._clock, "finite", lambda: self._find_diverged(snapshot))
            self._route.fill(pending, snapshot)
            wait_until(self._clock, found.done, LIMITED_ELSEWHERE, snapshot.check)
            snapshot.enter(Phase.SYNCING)
            if found.result():
                self._note_divergence(pending.save, found.result())
            return not found.result()

        yield_to_training()
        request = StagingRequest(
            prefix=taken.prefix,
            step=snapshot.step,
            time=taken.time,
            segments=[segment.id for segment in graph.shards],
            tensor_bytes=sum(map(snapshot.size_of, graph.shards)),
            other_bytes=graph.other_bytes,
            meta_graph=graph.meta_graph,
            fill=fill,
            check=snapshot.check,
            unscheduled=taken.unscheduled,
            needs_room_for_tensors=self._route.needs_room,
        )
        try:
            self._stager.stage(request, self._background.publisher.run_id)
            self.staging_seconds = self._clock.monotonic() - self.saved_at
            self._losses_in_a_row = 0
        except InputFailed as reason:
            self._report_lost(snapshot, str(reason))
        except SnapshotLost as reason:
            self._report_lost(snapshot, str(reason))
            self._losses_in_a_row += 1
            if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
                problem = f"{self._losses_in_a_row} snapshots in a row were lost: {reason}"
                self._health.fail(CheckpointError(f"{problem}. Check that host, then restart."))
        except Exception as error:
            self._health.fail(error)
            self._report_lost(snapshot, "the writer has stopped")
        finally:
            if self._snapshot is snapshot:
                self._progress.staging_step = self._snapshot = None

    def _find_diverged(self, snapshot: Snapshot) -> list[str]:
        if snapshot.step != self._progress.first_step:
            return sorted(self._graph.find_nonfinite(snapshot, self._exempt))
        self._exempt = self._graph.find_nonfinite(snapshot, frozenset())
        if self._exempt:
            logger.warning(
                "Not finite from the start, and so not watched: %s. Unless that is by design, go "
                "back with `tfckpt repair --last-finite`.",
                some_of(sorted(self._exempt)),
            )
        return []

    def _note_divergence(self, save: SaveAttempt, tensors: list[str]) -> None:
        self._progress.diverged = CheckpointError(
            f"Training has diverged: step {save.step} has NaN or infinity in {some_of(tensors)}. "
            "That checkpoint is not committed, and is kept for inspection in "
            f"{self._connection.location}/{save.aside}. A restart goes on from the last finite "
            'one. To save such weights all the same, set on_nonfinite="commit".'
        )
        self._events.tell("failed", str(self._progress.diverged), step=save.step)

    def _report_lost(self, snapshot: Snapshot, reason: str) -> None:
        if snapshot.phase is not Phase.LOST:
            snapshot.phase = Phase.LOST
            if self._snapshot is snapshot:
                self.last_step, self.last_was_lost = None, True
                self._progress.staging_step = None
            message = f"step {snapshot.step} was lost before it was staged: {reason}."
            self._events.tell("lost", message, step=snapshot.step)
