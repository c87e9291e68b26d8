"""Tells how a run's job is doing, and asks it for a save. Both work from any machine."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
from pathlib import Path
from typing import NamedTuple

from tfckpt_hooks.errors import CheckpointError, RetriesExhausted, StoreError
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.formats.records import Heartbeat
from tfckpt_hooks.operations.results import RunStatus
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import StallLimit, ticks
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.store import ABSENT, Body, generation_of

SILENT, STALLED, UNKNOWN = "silent", "stalled", "unknown"
_POLL_SECONDS = 1.0
_LONGEST_SAVE = 6 * 3600


class Alerts(NamedTuple):
    """What counts as a problem, besides a job that has failed, stalled or fallen silent."""

    max_age: float = math.inf
    expect_running: bool = False
    max_steps_at_risk: float = math.inf
    hang_timeout: float | None = None  # In place of the one that the job has learnt.


class Job(NamedTuple):
    """The run's last job, as far as its heartbeats tell."""

    beat: Heartbeat
    age: float  # Of its newest heartbeat.
    locks_stage: bool | None  # None unless its stage is on this machine.

    @property
    def process(self) -> tuple[str, int]:
        return self.beat.host, self.beat.pid

    @property
    def state(self) -> str:
        is_gone = self.locks_stage is False or self.age > records.OVERDUE_SECONDS
        return SILENT if self.beat.state == records.RUNNING and is_gone else self.beat.state


def find_job(reader: RunReader, clock: Clock, stage: Stage | None) -> Job | None:
    """Finds the run's last job. If its stage is on this machine, that has the fresher news."""
    beat = reader.heartbeat()
    if beat is None:
        return job_in(stage, clock) if stage and stage.is_in_use() else None
    age = max(0.0, reader.now() - beat.time)
    job = Job(beat, age, None)
    if beat.state == records.STOPPED and beat.error:  # By a command. It may not know that yet.
        return job
    own = job_in(stage, clock) if stage else None
    if own and own.process == job.process:
        return own._replace(age=min(age, own.age))
    is_here = beat.host == socket.gethostname() and os.path.isdir(beat.stage)
    own = job_in(Stage(Path(beat.stage), Disk()), clock) if is_here else None
    return own._replace(age=age) if own and own.process == job.process else job


def read_status(
    connection: Connection, reader: RunReader, stage: Stage | None, alerts: Alerts | None = None
) -> RunStatus:
    clock, unreachable, alerts = connection.clock, None, alerts or Alerts()
    local = job_in(stage, clock) if stage else None
    try:
        quick = RunReader(connection.brief_store) if local else reader
        job, (committed, committed_age) = find_job(quick, clock, stage), newest_commit(quick)
        if job is None and committed_age is None:
            take_inventory(quick, connection.location).require_run()
    except RetriesExhausted as error:
        if local is None or stage is None:
            raise
        job, unreachable = local, str(error)
        committed, committed_age = local.beat.committed_step, None
        if committed is not None:
            with contextlib.suppress(OSError):
                committed_age = max(0.0, clock.time() - stage.last_commit_time())
    if job and committed_age is not None and has_saved_since(job, committed, committed_age):
        job = None
    state, age = (job.state, job.age) if job else (UNKNOWN, None)
    if job and _has_stalled(job, alerts.hang_timeout):
        state = STALLED
    known = job.beat if job else Heartbeat(UNKNOWN, "", 0, 0)
    step = None if known.step is None else max(known.step, committed or 0)
    at_risk = known.steps_at_risk if committed is None or step is None else step - committed
    is_same = known.committed_step == committed
    found = RunStatus(
        state=state,
        host=known.host or None,
        step=step,
        heartbeat_age=age,
        committed_step=committed,
        committed_age=committed_age,
        steps_at_risk=0 if state == records.FINISHED else at_risk,
        pending_steps=tuple(s for s in known.pending_steps if is_same or s > (committed or -1)),
        error=known.error,
        unreachable=unreachable,
        problems=(),
        is_lower_bound=state == SILENT,
    )
    problems = _find_problems(found, known.still_for, alerts)
    return dataclasses.replace(found, problems=tuple(problems))


def request_save(
    connection: Connection, reader: RunReader, stage: Stage | None, wait: bool
) -> int | None:
    """Asks the job to save. With `wait`, returns the newest committed step once it has."""
    store, clock = connection.store, connection.clock
    before = read_status(connection, reader, stage)
    if before.state not in (records.RUNNING, STALLED):
        raise CheckpointError(
            f"No job of tfckpt-hooks is known to be saving to {connection.location}: its state is "
            f"{before.state}. Nothing was requested."
        )
    name, owner = names.REQUESTS + new_id(connection.rng), generation_of(store.stat(names.OWNER))
    request = store.write(name, Body.of_bytes(records.encode()), ABSENT)
    limit = StallLimit(clock, _LONGEST_SAVE, lambda: f"the job on {before.host} has not saved yet")
    for _ in ticks(clock, _POLL_SECONDS) if wait else ():
        is_met, status = store.stat(name) is None, read_status(connection, reader, stage)
        if owner != generation_of(store.stat(names.OWNER)):  # The new job deletes it unmet.
            raise CheckpointError(
                f"The job on {before.host} was replaced before it was known to have saved. To "
                "have the new one save, ask again."
            )
        if is_met:
            return status.committed_step
        if status.state not in (records.RUNNING, STALLED):
            with contextlib.suppress(StoreError):
                store.delete(name, request.generation)
            if status.state in (records.FINISHED, records.STOPPED) and not status.steps_at_risk:
                return status.committed_step
            why = f" ({status.error})" if status.error else ""
            raise CheckpointError(f"The job did not commit the save: it is {status.state}{why}.")
        limit.check()
    clock.check()
    return None


def job_in(stage: Stage, clock: Clock) -> Job | None:
    beat = stage.heartbeat()
    return Job(beat, abs(clock.time() - beat.time), stage.is_in_use()) if beat else None


def newest_commit(reader: RunReader) -> tuple[int | None, float | None]:
    """Returns the step and the age of the checkpoint that the state file names."""
    state = reader.read_state().state
    index = state and reader.stat(f"{names.prefix_of(state.latest)}.{names.INDEX}")
    if state is None or not index:
        return None, None
    step = names.step_of(state.latest)
    return None if step == names.NO_STEP else step, max(0.0, reader.now() - index.updated)


def has_saved_since(job: Job, step: int | None, age: float) -> bool:
    """Says whether the newest checkpoint is another program's, from after the job's end."""
    is_its_own = step is not None and step <= (job.beat.step or 0)
    is_later = age + records.OVERDUE_SECONDS < job.age
    return is_later and not is_its_own and job.state != records.RUNNING


def _has_stalled(job: Job, hang_timeout: float | None) -> bool:
    limit = hang_timeout or job.beat.patience or math.inf
    return job.state == records.RUNNING and job.beat.still_for >= limit


def _find_problems(found: RunStatus, still_for: float, alerts: Alerts) -> list[str]:
    if found.state == records.FINISHED:
        return []
    problems = {
        records.FAILED: ["The job has failed."],
        SILENT: ["The job's heartbeat has stopped. It was killed, froze, or cannot reach the run."],
        STALLED: [f"The job lives, but has ended no step for {format_seconds(round(still_for))}."],
    }.get(found.state, [])
    if alerts.expect_running and found.state != records.RUNNING and not problems:
        problems.append("No job is known to be running, and the run has not finished.")
    if found.steps_at_risk > alerts.max_steps_at_risk:
        problems.append(f"The steps at risk, {found.steps_at_risk}, are over max-steps-at-risk.")
    if math.isfinite(alerts.max_age) and found.committed_age is None:
        problems.append("No checkpoint is committed.")
    ages = {"newest checkpoint": found.committed_age, "last heartbeat": found.heartbeat_age}
    for what, age in ages.items():
        if age is not None and age > alerts.max_age:
            problems.append(f"The {what} is {format_seconds(age)} old, which is over max-age.")
    return problems
