"""Says in the run, and in the stage, how a job is doing. It is best effort, and no lease."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import JobEnded, logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.formats.records import Heartbeat
from tfckpt_hooks.policy.hangs import Pace
from tfckpt_hooks.policy.units import count, format_seconds, format_size
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import ticks, wait_until
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.health import UNANSWERED_SECONDS
from tfckpt_hooks.storage.store import Body, generation_of

_LOCAL_INTERVAL = 2.0
_STARTING_SECONDS = 3.0
_RETRY_SECONDS = 1.0
_LAST_BEAT_LIMIT = 5.0
_MAX_ERROR_LENGTH = 2000


@dataclasses.dataclass(eq=False)
class HeartbeatWriter:
    """Writes the heartbeat to the bucket and the disk, on a thread each, since either can hang."""

    _connection: Connection
    _stage: Stage
    _queue: StageQueue
    _publisher: Publisher
    _progress: JobProgress

    def __post_init__(self) -> None:
        self._clock, self._store = self._connection.clock, self._connection.single_attempts
        self._bucket, self._retry = self._connection.health, self._connection.retry
        self._end = JobEnded(records.RUNNING)
        self._pace = Pace(self._clock.monotonic())
        self._unsent_since = math.inf
        self._room: int | None = None
        self._threads: list[Callable[[], bool]] = []
        self._connection.events.subscribe(JobEnded, self._stop)

    def start(self, resumes_from: int | None) -> None:
        """Starts the heartbeat, after the takeover. Later calls do nothing."""
        if not self._threads:
            local, self._pace = self._stage.heartbeat(), Pace(self._clock.monotonic())
            loops = [lambda: self._beat_in_the_run(local, resumes_from), self._beat_in_the_stage]
            self._threads = [in_background(self._clock, "heartbeat", loop).done for loop in loops]

    def _stop(self, end: JobEnded) -> None:
        self._end = end
        self._clock.wake()
        limit = max(0.2, min(_LAST_BEAT_LIMIT, self._clock.time_left()))
        if self._threads and self._bucket.is_failing:
            limit = min(limit, _RETRY_SECONDS)
        wait_until(self._clock, lambda: all(done() for done in self._threads), limit)

    def describe_stakes(self, lasted: float) -> str:
        """Says what an outage puts at stake. It asks neither the bucket nor the disk."""
        status, left = self._progress.status(), max(0.0, self._retry.deadline - lasted)
        committed = "none" if status.committed_step is None else status.committed_step
        outage = f" This has lasted {format_seconds(lasted)}." if lasted >= 1 else ""
        at_risk = count(status.steps_at_risk, "step")
        stakes = f" The last committed step is {committed}, with {at_risk} at risk."
        room = "" if self._room is None else f" The stage has room for {format_size(self._room)}."
        deadline = f" The deadline is in {format_seconds(left)}."
        return outage + (stakes if self._threads else "") + room + deadline

    def _is_over(self) -> bool:
        return self._end.state != records.RUNNING

    def _note_pace(self, now: float) -> Pace:
        progress = self._progress
        has_trained = progress.has_begun and progress.current_step > progress.first_step
        step, is_slow = progress.step if has_trained else None, progress.activity != "training"
        is_excused = progress.activity == "evaluating" or self._waits_for_the_bucket(now)
        pace = self._pace = self._pace.after(now, step, is_slow, is_excused)
        return pace

    def _waits_for_the_bucket(self, now: float) -> bool:
        activity = self._progress.activity
        if self._bucket.reads_fail or now - self._unsent_since >= UNANSWERED_SECONDS:
            return True
        if activity in ("saving", "ending") and self._queue.steps:  # An upload may just be slow.
            return True
        return self._bucket.is_down and activity != "restore"  # That one retries a lost host too.

    def _beat(self) -> Heartbeat:
        end, step, status = self._end, self._progress.step, self._progress.status()
        now, time_left = self._clock.monotonic(), self._clock.time_left()
        pace = self._note_pace(now)
        failing = None if self._is_over() else self._bucket.last_error
        error = end.error or status.error or failing
        return Heartbeat(
            end.state,
            socket.gethostname(),
            os.getpid(),
            self._clock.time(),
            step,
            status.committed_step,
            status.pending_steps,
            status.steps_at_risk,
            error and error[:_MAX_ERROR_LENGTH],
            self._publisher.retention if step is not None else None,
            str(self._stage.folder),
            self._progress.job_id,
            end.cause,
            self._progress.max_steps,
            max(0.0, now - pace.still_since),
            pace.patience,
            max(0.0, time_left) if math.isfinite(time_left) else 0.0,
            os.environ.get(records.START_VARIABLE, "")[:64],
        )

    def _beat_in_the_stage(self) -> None:
        def write() -> None:
            with contextlib.suppress(OSError):
                self._room = self._queue.room()
                self._stage.set_heartbeat(self._beat())

        write()
        for _ in ticks(self._clock, _LOCAL_INTERVAL, self._is_over):
            write()
        # The clock may be cancelled first.
        wait_until(self._clock, self._is_over, _LAST_BEAT_LIMIT)
        write()

    def _beat_in_the_run(self, local: Heartbeat | None, resumes_from: int | None) -> None:
        clock, before = self._clock, None
        with contextlib.suppress(CheckpointError):
            before = RunReader(self._connection.brief_store).heartbeat()
        # Each is aged on the clock that stamped it.
        aged = [(self._store.now() - before.time, before)] if before else []
        aged += [(abs(clock.time() - local.time), local)] if local else []
        if aged:
            self._tell_of_unclean_end(*min(aged, key=lambda pair: pair[0]), resumes_from)
        if before and before.retention and before.retention.metric:
            self._warn_if_forgotten(before.retention.metric)
        while True:
            beat = self._beat()
            beat = beat._replace(retention=beat.retention or (before and before.retention))
            is_sent = self._try_to_send(beat)
            if is_sent and beat.state != records.RUNNING:
                return
            # The first comes before the graph is built, and is soon followed by one with a step.
            pause = records.HEARTBEAT_SECONDS if beat.step is not None else _STARTING_SECONDS
            has_ended = self._is_over if beat.state == records.RUNNING else bool
            wait_until(clock, has_ended, pause if is_sent else _RETRY_SECONDS, clock.check)

    def _try_to_send(self, beat: Heartbeat) -> bool:
        self._unsent_since = min(self._unsent_since, self._clock.monotonic())
        try:
            generation = generation_of(self._store.stat(names.STATUS))
            self._publisher.confirm_ownership(self._store)
            self._store.write(
                names.STATUS, Body.of_bytes(records.serialize_heartbeat(beat)), generation
            )
        except WriterConflictError:
            raise  # The record is the new job's now.
        except CheckpointError:
            return False
        self._unsent_since = math.inf
        return True

    def _warn_if_forgotten(self, metric: str) -> None:
        if self._publisher.retention.metric != metric:
            logger.warning(
                "The last job kept the best checkpoints by %r. This one's Retention does not, so "
                "it may delete them. Restart it with that rule, or keep them with `tfckpt pin`.",
                metric,
            )

    def _tell_of_unclean_end(self, age: float, beat: Heartbeat, resumes_from: int | None) -> None:
        lost = max(0, (beat.step or 0) - (resumes_from or 0))
        if beat.state == records.FINISHED or (beat.state == records.STOPPED and not lost):
            return
        end, reached = beat.state, f"step {max(beat.step or 0, resumes_from or 0)}"
        if beat.state == records.RUNNING:  # It may have trained on unheard, as in an outage.
            end, reached = "did not end cleanly", f"at least {reached}"
        logger.warning(
            "The last job, on %s, %s. It had reached %s, and was last heard from %s ago%s. This "
            "one goes on from %s.",
            beat.host,
            end,
            "no known step" if beat.step is None else reached,
            format_seconds(max(0, round(age))),
            f" ({beat.error.rstrip('.')!r})" if beat.error else "",
            "the start" if resumes_from is None else f"step {resumes_from}",
        )
