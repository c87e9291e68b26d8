"""Keeps a command from taking a run away from a live job, unless the user has said to."""

from __future__ import annotations

import contextlib
from typing import Iterator

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.operations.status import Job, find_job
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import update
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo

_POLL_SECONDS = 2.0
_STOPPED = "A command with --stop-job has taken over the run."


class JobGuard:
    """Knows whether a job is saving to a run, and whether the user allows stopping it."""

    def __init__(self, connection: Connection, stage: Stage | None, stop_job: bool = False) -> None:
        self._connection = connection
        self._reader = RunReader(connection.store)
        self._stage = stage
        self._stop_job = stop_job
        self._found_dead: tuple[str, int] | None = None

    def describe_live_job(self, wait: bool = False) -> str | None:
        """Returns a sentence about the job that is saving to the run, or None if there is none.

        With `wait`, a job whose heartbeat is late is watched until it beats or counts as silent.
        """
        clock, where = self._connection.clock, self._connection.location
        if self._stage and self._stage.is_in_use():
            return f"A job on this machine is saving to this run ({where})."
        job = self._running_job()
        if job and wait and _is_in_doubt(job):
            left = format_seconds(round(records.OVERDUE_SECONDS - job.age))
            logger.info("The job on %s may be dead. Waiting up to %s to see.", job.beat.host, left)
        while job and wait and _is_in_doubt(job):
            clock.sleep(_POLL_SECONDS)
            job = self._running_job()
        if job is None:
            return None
        ago = format_seconds(round(job.age))
        return f"A job on {job.beat.host} is saving to this run ({where}), as of {ago} ago."

    def before_locking(self, stage: Stage) -> None:
        """Notes whether the stage's job is dead, which its lock no longer tells once we hold it."""
        job, self._stage = find_job(self._reader, self._connection.clock, stage), None
        if job and job.locks_stage is False:
            self._found_dead = job.process

    @contextlib.contextmanager
    def taking_over(self) -> Iterator[None]:
        """Wraps a takeover, and refuses one that would stop a job without the user's leave."""
        live = self.describe_live_job(wait=not self._stop_job)
        if live and not self._stop_job:
            raise CheckpointError(
                f"{live} This would stop it, so nothing was changed. Try again once it has ended, "
                "or add --stop-job (stop_job=True)."
            )
        yield
        if live:
            logger.warning("%s It will now stop.", live)
            update(self._connection.store, names.STATUS, self._as_stopped)

    def _running_job(self) -> Job | None:
        job = find_job(self._reader, self._connection.clock, self._stage)
        if job is None or job.process == self._found_dead or job.beat.state != records.RUNNING:
            return None
        return job if job.locks_stage or job.state == records.RUNNING else None

    def _as_stopped(self, heartbeat: ObjectInfo | None) -> bytes | None:
        """Ends the job's heartbeat for it, since it may no longer write to the run."""
        beat = records.parse_heartbeat(self._reader.read_record(heartbeat))
        if beat is None or beat.state != records.RUNNING:
            return None
        ended = beat._replace(state=records.STOPPED, error=_STOPPED, cause="taken_over")
        return records.serialize_heartbeat(ended)


def _is_in_doubt(job: Job) -> bool:
    return job.age > records.LATE_SECONDS and not job.locks_stage
