"""Looks at a run for its supervisor. A look is brief, and says so if the bucket has failed."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Callable

from tfckpt_hooks.errors import CheckpointError, RetriesExhausted, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.operations.status import Job, find_job, has_saved_since, job_in, newest_commit
from tfckpt_hooks.policy.hangs import LONG_PATIENCE
from tfckpt_hooks.policy.restarts import Beat, Look
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.health import try_a_write

_BRIEF = RetryPolicy(initial_delay=0.1, max_delay=0.2, max_attempts=5, deadline=5)
_LATE_IN_THE_RUN, _LATE_IN_THE_STAGE = 2 * records.HEARTBEAT_SECONDS, 10.0


class Lookout:
    def __init__(self, connection: Connection, find_stage: Callable[[], Stage | None]) -> None:
        self._clock, self._location = connection.clock, connection.location
        self._store = connection.unheard_store(_BRIEF)
        self._find_stage = find_stage
        self._stage: Stage | None = None  # The last that a heartbeat named on this machine.
        self._has_looked = self._is_failing = False

    def look(self) -> Look:
        """Returns the run's state now. The first look raises what waiting would not mend."""
        stage, is_first = self._stage, not self._has_looked
        self._has_looked = True
        try:
            stage = stage or self._find_stage()
            look = self._read(stage)
        except Exception as error:  # No failure of ours may cost the job its supervisor.
            is_outage = isinstance(error, RetriesExhausted)
            if is_first and not is_outage:
                raise
            if not self._is_failing:
                logger.warning("%s. Until the run can be read, no hang or end is judged.", error)
            self._is_failing, job = True, None
            with contextlib.suppress(CheckpointError, OSError):
                job = job_in(stage, self._clock) if stage else None
            return Look(self._clock.monotonic(), job and _as_beat(job), is_outage=is_outage)
        self._is_failing = False
        return look

    def _read(self, stage: Stage | None) -> Look:
        reader = RunReader(self._store)
        job, (committed, age) = find_job(reader, self._clock, stage), newest_commit(reader)
        if job and age is not None and has_saved_since(job, committed, age):
            job = None
        if job and job.locks_stage is not None:
            self._stage = Stage(Path(job.beat.stage), Disk())
        record = reader.read_record(reader.stat(names.OWNER))
        owner = records.parse_owner(record, reader.url(names.OWNER))
        is_heard = job and job.state == records.RUNNING and job.age <= records.HEARTBEAT_SECONDS
        is_outage = not is_heard and self._refuses_writes()
        process = owner and f"{owner.host}:{owner.pid}"
        beat = job and _as_beat(job)
        return Look(self._clock.monotonic(), beat, process, committed or 0, is_outage)

    def _refuses_writes(self) -> bool:
        """Tells whether an outage may explain a silence."""
        try:
            if self._location.bucket:
                try_a_write(self._store, f"{names.TEMP}probe")
        except StoreError as error:  # We may have no leave to write, which is no outage.
            return isinstance(error, RetriesExhausted)
        return False


def _as_beat(job: Job) -> Beat:
    beat = job.beat
    is_dead = beat.state == records.RUNNING and job.locks_stage is False
    return Beat(
        job=beat.job_id or f"{beat.host}:{beat.pid}",
        process=f"{beat.host}:{beat.pid}",
        stamp=beat.time,
        age=job.age,
        late_after=_LATE_IN_THE_RUN if job.locks_stage is None else _LATE_IN_THE_STAGE,
        state="dead" if is_dead else beat.state,
        cause=beat.cause,
        step=beat.step or 0,
        max_steps=beat.max_steps,
        still_for=beat.still_for,
        patience=beat.patience or LONG_PATIENCE,
        grace_left=beat.grace_left,
        start_id=beat.start_id,
    )
