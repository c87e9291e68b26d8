"""What stands in for `Saver.save`: take the snapshot, and stage it in the background."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import time
from concurrent.futures import Future
from typing import Any

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.patience import Patience
from tfckpt_hooks.publish.stager import Job, Stager
from tfckpt_hooks.publish.workers import in_background, is_done
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.training.capture import Capture, SnapshotLost
from tfckpt_hooks.training.graph_ops import GraphOps

_POLL = 0.1
_PING_WAIT = 5.0
_ABANDON_WAIT = 10.0


class Saving:
    """One snapshot at a time: the next waits until this one is staged."""

    def __init__(self, writer: Writer, ops: GraphOps) -> None:
        self._writer = writer
        self._ops = ops
        self._stager = Stager(writer)
        self._staging: Future[None] | None = None
        self._pings: dict[int, Future[Any]] = {}
        self._watched: tuple[Capture, Patience] | None = None
        self.capture: Capture | None = None
        self.last_step: int | None = None  # Saved or restored, and not lost.
        self.pause = 0.0
        self._paused_at = math.nan

    def warm_up(self, session: Any) -> None:
        """Moves the first snapshot's allocations and graph pass out of training."""
        self._ops.snapshot.take(session)

    def begin_pause(self, session: Any, step: int) -> None:
        """Call before other listeners prepare the variables, so that a hang there is seen too."""
        if self.capture and (self.capture.step, self.capture.phase) == (step, "snapshot"):
            return
        if step == self.last_step:
            return
        self._paused_at = time.monotonic()
        self.wait_until_staged(for_training=True)
        self._writer.check()
        self.capture = Capture(session, step)

    def save(self, session: Any, prefix: str, step: int) -> None:
        if self.last_step is not None and step < self.last_step:
            raise CheckpointError(
                f"The global step went back from {self.last_step} to {step}, and a committed step "
                "is never rewritten. To go back, use `tfckpt repair --step` or a new model_dir."
            )
        if step == self.last_step:
            return
        self.begin_pause(session, step)
        capture = self.capture
        assert capture is not None
        try:
            capture.measures = self._ops.snapshot.take(session)
        except BaseException:
            self.capture = None
            raise
        capture.phase = "staging"
        capture.note_progress()
        self.last_step = step
        taken = self._writer.clock.time()
        self._staging = in_background("stage", lambda: self._stage(capture, prefix, taken))
        if not self._ops.copies:
            self.wait_until_staged(for_training=True)
        self.pause = time.monotonic() - self._paused_at
        message = f"step {step} saved to memory; training paused for {format_seconds(self.pause)}."
        if not self._ops.copies:
            message = f"step {step}: training paused for {format_seconds(self.pause)}."
        self._writer.journal.tell("snapshot", message, step=step, seconds=self.pause)

    def wait_until_staged(self, timeout: float = math.inf, for_training: bool = False) -> bool:
        """`supervise` bounds this wait."""
        give_up = time.monotonic() + timeout
        staging, capture = self._staging, self.capture
        if capture and for_training:
            capture.awaited = True
        while staging and not is_done(staging, _POLL):
            self._writer.check()
            self._writer.clock.check()
            if time.monotonic() >= give_up:
                return False
        return True

    def session_ending(self, idle_limit: float) -> None:
        """Gives the staging its last chance, for as long as it makes progress."""
        staging, capture = self._staging, self.capture
        if staging and capture and capture.phase == "staging":
            capture.awaited, capture.idle_limit = True, idle_limit
            patience = Patience(self._writer.clock, idle_limit, self.describe, self._last_progress)
            try:
                while not is_done(staging, _POLL):
                    capture.check()
                    patience.check()
            except (CheckpointError, SnapshotLost):
                capture.abandon("its session ended before it was staged")

    def session_ended(self) -> None:
        staging, capture = self._staging, self.capture
        if capture and staging and not is_done(staging, _ABANDON_WAIT):
            self._report_lost(capture, "its session ended before it was staged")
        self.capture = self._staging = None
        self._pings.clear()

    def supervise(self) -> None:
        """Call every second or so. Reports a slow save, and raises Stuck at the deadline."""
        capture = self.capture
        if capture is None:
            self._watched = None
            return
        if self._stager.waiting_for_room:  # That wait has its own reports and limit.
            capture.note_progress()
            self._watched = None
            return
        if self._watched is None or self._watched[0] is not capture:
            limit = self._writer.settings.retry.deadline
            patience = Patience(
                self._writer.clock, limit, self.describe, lambda: capture.last_progress
            )
            self._watched = capture, patience
        self._watched[1].check()

    def describe(self) -> str:
        capture = self.capture
        if capture is None:
            return "the save has just finished"
        where = f"step {capture.step} is in its {capture.phase} phase"
        if capture.phase == "snapshot":
            silent = self._silent_shards(capture)
            return f"{where}; no answer from {'; '.join(silent)}" if silent else where
        return f"{where}, at {'; '.join(capture.unfinished()) or self._writer.stage.steps}"

    def _last_progress(self) -> float:
        capture = self.capture
        if capture is None or self._stager.waiting_for_room:
            return self._writer.last_progress()
        return capture.last_progress

    def _silent_shards(self, capture: Capture) -> list[str]:
        snapshot = self._ops.snapshot
        for number, ping in enumerate(snapshot.pings):
            if number not in self._pings or self._pings[number].done():
                self._pings[number] = in_background("ping", functools.partial(capture.run, ping))
        pings = dict(self._pings)
        concurrent.futures.wait(pings.values(), _PING_WAIT)
        return [str(snapshot.shards[n]) for n, p in pings.items() if not p.done() or p.exception()]

    def _stage(self, capture: Capture, prefix: str, taken: float) -> None:
        job = Job(
            prefix=prefix,
            step=capture.step,
            time=taken,
            shard_count=len(self._ops.snapshot.shards),
            tensor_bytes=sum(map(capture.size_of, self._ops.snapshot.shards)),
            other_bytes=self._ops.other_bytes,
            meta_graph=self._ops.meta_graph,
            fill=lambda draft: self._ops.route.fill(draft, capture),
            check=capture.check,
        )
        try:
            self._stager.stage(job)
        except SnapshotLost as reason:
            self._report_lost(capture, str(reason))
        except Exception as error:
            self._writer.fail(error)
            self._report_lost(capture, "the writer has stopped")
        finally:
            if self.capture is capture:
                self.capture = None

    def _report_lost(self, capture: Capture, reason: str) -> None:
        if capture.phase != "lost":
            capture.phase = "lost"
            if self.capture is capture:
                self.last_step = None
            message = f"step {capture.step} was lost before it was staged: {reason}."
            self._writer.journal.tell("lost", message, step=capture.step)
