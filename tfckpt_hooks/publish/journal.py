"""Keeps a job's journal in the run, for `tfckpt report`. It is best effort, and fails no job."""

from __future__ import annotations

import dataclasses
import os
import socket
from concurrent.futures import Future
from typing import Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import JobEnded
from tfckpt_hooks.formats import journal, names
from tfckpt_hooks.formats.journal import MAX_ERROR_LENGTH, Sighting, Start
from tfckpt_hooks.formats.records import Heartbeat
from tfckpt_hooks.policy.goodput import Span, journal_interval
from tfckpt_hooks.publish.appender import Appender
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.timesheet import Timesheet
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.own_process import Process
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import ticks, wait_until
from tfckpt_hooks.storage.appending import Composer, extend_by_rewriting
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import Body, ObjectInfo, Store

_SAMPLE_SECONDS = 0.5
_LONGEST_BACKOFF = 2.0
_LAST_SEND_LIMIT, _IN_AN_OUTAGE = 5.0, 0.2
_SMALL_BYTES = 4096


class JournalWriter:
    """Samples a job's time on one thread, and sends its journal on another."""

    def __init__(self, connection: Connection, progress: JobProgress, process: Process) -> None:
        clock = self._clock = connection.clock
        self._bucket, self._process = connection.health, process
        self._continues, age = process.has_trained, process.startup_seconds()
        self._name = names.JOURNAL + progress.job_id
        self._sheet = Timesheet(connection, progress, age)
        retry = connection.retry
        longest = max(retry.initial_delay, min(retry.max_delay, _LONGEST_BACKOFF))
        self._store = connection.unheard_store(dataclasses.replace(retry, max_delay=longest))
        is_billed = bool(connection.location.bucket)
        self._composer = Composer(lambda: names.TEMP + new_id(connection.rng), is_billed)
        self._file = Appender(str(connection.location), extend=self._extend)
        self._sending: Future[None] | None = None
        self._end: JobEnded | None = None
        self._sheet.sample()  # The time before this job was no outage.
        connection.events.subscribe(JobEnded, self._hear_of_end)
        in_background(clock, "timesheet", self._run_sampling)

    def start(self, step: int | None, left_here: Callable[[], Heartbeat | None]) -> None:
        """Starts to send, after the takeover and before this job's first heartbeat."""
        if not self._sending:
            took_over, self._process.has_trained = self._sheet.age, True
            before = left_here()
            self._sending = in_background(
                self._clock, "journal", lambda: self._run_sending(took_over, step, before)
            )

    def close(self) -> None:
        """Waits briefly for the last lines. The next job here tells of them if they stay behind."""
        limit = _IN_AN_OUTAGE if self._bucket.is_failing else _LAST_SEND_LIMIT
        if self._sending:
            wait_until(self._clock, self._sending.done, min(limit, self._clock.time_left()))

    def _hear_of_end(self, end: JobEnded) -> None:
        self._end = end._replace(error=end.error[:MAX_ERROR_LENGTH])
        self._clock.wake()

    def _run_sampling(self) -> None:
        for _ in ticks(self._clock, _SAMPLE_SECONDS):
            self._sheet.sample()

    def _run_sending(self, took_over: float, step: int | None, before: Heartbeat | None) -> None:
        is_begun, end = False, None
        while not end:
            interval = journal_interval(self._sheet.age) if is_begun else 0
            wait_until(self._clock, lambda: self._end, interval, self._clock.check)
            try:
                owner, end = self._store.stat(names.OWNER), self._end
                if owner:  # Or the run was wiped, and is to stay so.
                    if not is_begun:
                        self._add(self._start(owner, took_over, step, before))
                        is_begun = True
                    self._add(*self._sheet.take_spans(is_last=bool(end)), *filter(None, [end]))
                    self._file.send_to(self._store)
                    continue
            except (CheckpointError, OSError):
                end = self._end
            self._clock.sleep(0 if end else _LONGEST_BACKOFF)

    def _add(self, *entries: Start | Span | JobEnded) -> None:
        self._file.append(self._name, b"".join(map(journal.serialize, entries)))

    def _start(
        self, owner: ObjectInfo, took_over: float, step: int | None, beat: Heartbeat | None
    ) -> Start:
        # A reply's date is rounded down, which could put this job before the last.
        now = max(self._store.now(), owner.updated)
        host, before = socket.gethostname(), None
        if beat and beat.host == host and 0 <= self._clock.time() - beat.time < now:
            time, error = now - (self._clock.time() - beat.time), beat.error or ""
            before = Sighting(host, beat.pid, time, beat.step, beat.state, error[:MAX_ERROR_LENGTH])
        launched = now - self._sheet.age
        return Start(host, os.getpid(), launched, took_over, step, self._continues, before)

    def _extend(self, store: Store, old: ObjectInfo, body: Body) -> bool:
        """Appends to the journal. A small one is rewritten, since a first compose takes seconds."""
        extend = extend_by_rewriting if old.size < _SMALL_BYTES else self._composer.extend
        return extend(store, old, body)
