"""Reads a run's journals, and completes them from the heartbeats that outlived their jobs."""

from __future__ import annotations

import collections
import functools
import re
from typing import NamedTuple

from tfckpt_hooks.errors import NewerFormat, NotFound
from tfckpt_hooks.formats import journal, names, records
from tfckpt_hooks.formats.journal import Journal, Sighting
from tfckpt_hooks.operations.status import SILENT, find_job
from tfckpt_hooks.policy.goodput import KILLED, RUNNING, JobLog, Span, journal_interval
from tfckpt_hooks.policy.units import MIB, count
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, Store

MAX_BYTES, MAX_OBJECTS = 64 * MIB, 5000
_NAME = re.compile(rf"{re.escape(names.JOURNAL)}(\w+)(\.[0-9]{{12}})?")
_STAGE_BEAT_SECONDS = 2.0
_CLOCK_SLACK = 2.0  # Two jobs' readings of the bucket's clock can differ by that.


class Job(NamedTuple):
    log: JobLog
    host: str | None = None
    pid: int | None = None
    cause: str | None = None
    error: str = ""
    before: Sighting | None = None
    has_journal: bool = True


def read_history(connection: Connection, reader: RunReader) -> tuple[list[Job], list[str]]:
    """Returns the jobs in the order of their takeovers, and notes on what could not be read."""
    newest = find_job(
        reader, connection.clock, None
    )  # First, so that it is of no job that the listing lacks.
    jobs, notes = _read_journals(connection)
    jobs.sort(key=lambda job: job.log.took_over)
    last_of: dict[tuple[str | None, int | None], int] = {}
    for number, job in enumerate(jobs):
        if job.before and job.before[:2] in last_of:
            earlier = last_of[job.before[:2]]
            jobs[earlier] = _complete(jobs[earlier], job.before, _STAGE_BEAT_SECONDS)
        last_of[job.host, job.pid] = number
    if newest:
        beat, age = newest.beat, newest.age
        if newest.locks_stage is not None:  # It is the stage's, on this machine's clock.
            age = max(0.0, connection.clock.time() - beat.time)
        time = reader.now() - age
        seen = Sighting(beat.host, beat.pid, time, beat.step, beat.state, beat.error or "")
        if newest.process in last_of:
            number = last_of[newest.process]
            jobs[number] = _complete(jobs[number], seen, records.HEARTBEAT_SECONDS)
        elif not jobs or time > jobs[-1].log.end + records.HEARTBEAT_SECONDS:
            log = JobLog(time, time, None, [Span(time, beat.step, {})])
            jobs.append(_complete(Job(log, beat.host, beat.pid, has_journal=False), seen, 0))
    if jobs and jobs[-1].log.ending == KILLED:
        last = jobs[-1]
        is_gone = newest and newest.process == (last.host, last.pid) and newest.state == SILENT
        if not is_gone and reader.now() - last.log.end <= records.OVERDUE_SECONDS:
            jobs[-1] = last._replace(log=last.log._replace(ending=RUNNING))
    return jobs, notes


def _read_journals(connection: Connection) -> tuple[list[Job], list[str]]:
    store, notes = connection.store, []
    listed = [info for info in store.list(names.JOURNAL) if _NAME.fullmatch(info.name)]
    parts, room = collections.defaultdict(list), MAX_BYTES
    for info in sorted(listed, key=lambda info: -info.updated)[:MAX_OBJECTS]:
        if info.size <= room and not info.gzipped:
            parts[info.name[len(names.JOURNAL) :].partition(".")[0]].append(info)
            room -= info.size
    if left_out := len(listed) - sum(map(len, parts.values())):
        notes.append(f"Left out, as too old or too large: {count(left_out, 'journal file')}.")
    files = [sorted(infos) for infos in parts.values()]
    contents = connection.pool.run_all(functools.partial(_read, store, one) for one in files)
    jobs, damaged = [], 0
    for infos, data in zip(files, contents):
        try:
            found = journal.parse(data, store.url(infos[0].name))
        except NewerFormat as error:
            notes.append(str(error))
            continue
        damaged += found.is_damaged
        if found.start or found.spans:
            jobs.append(_job_of(found, infos[-1].updated))
    if damaged:
        notes.append(f"Damaged, and read as far as possible: {count(damaged, 'journal')}.")
    return jobs, notes


def _read(store: Store, parts: list[ObjectInfo]) -> bytes:
    def read(listed: ObjectInfo) -> bytes:
        try:
            return store.read_all(listed)
        except NotFound:  # A live job has just added to it.
            info = store.stat(listed.name)
            return store.read(info, 0, listed.size) if info else b""

    return b"\n".join(despite_races(functools.partial(read, one)).rstrip() for one in parts)


def _job_of(found: Journal, updated: float) -> Job:
    """Puts a journal on the bucket's clock. Without its first line, its last write tells when."""
    start, end = found.start, found.end
    zero = start.launched if start else updated - found.spans[-1].end
    spans = [
        span._replace(end=zero + span.end, commits=[(zero + t, step) for t, step in span.commits])
        for span in found.spans
    ]
    if start:
        log = JobLog(zero, zero + start.took_over, start.step, spans, continues=start.continues)
        job = Job(log, start.host, start.pid, before=start.before)
    else:
        began = spans[0].end - sum(spans[0].seconds.values())
        job = Job(JobLog(began, began, None, spans))
    first = next((span.step for span in spans if span.resumes), None)
    log = job.log._replace(
        first_step=first if job.log.first_step is None else job.log.first_step,
        ending=end.state if end else KILLED,
        unheard=journal_interval(job.log.end - zero),
    )
    return job._replace(log=log, cause=end.cause if end else None, error=end.error if end else "")


def _complete(job: Job, seen: Sighting, unheard: float) -> Job:
    """Adds what a heartbeat tells of the time after the journal's last line."""
    log, seconds = job.log, seen.time - job.log.end
    if log.ending != KILLED or seconds < -_CLOCK_SLACK:
        return job
    is_by_a_command = seen.state == records.STOPPED and seen.error  # Maybe long after a kill.
    if seconds > 0 and not is_by_a_command:
        last = log.spans[-1] if log.spans else Span(log.end, log.first_step, {})
        step = last.step if seen.step is None else seen.step
        stands = step == last.step
        doing = max(last.seconds, key=last.seconds.__getitem__, default="startup")
        doing = doing if stands and not last.resumes else "training"
        longest = last.longest + seconds if stands and doing == "training" else 0.0
        failing = seconds if seen.error and seen.state == records.RUNNING else 0.0
        span = Span(seen.time, step, {doing: seconds}, failing, longest)
        log = log._replace(spans=[*log.spans, span], unheard=min(unheard, log.unheard))
    if seen.state == records.RUNNING:
        return job._replace(log=log)
    return job._replace(log=log._replace(ending=seen.state), error=seen.error)
