"""Judges whether the bucket is down, from the requests that are made anyway and from probes."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Callable

from tfckpt_hooks.errors import PreconditionFailed, StoreError
from tfckpt_hooks.events import EventLog, Retried
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import Progress, ticks
from tfckpt_hooks.storage.store import NO_OBJECTS_GENERATION, Body, Store

PROBE_INTERVAL = 2.0
UNANSWERED_SECONDS = 5.0
_PROBE_ATTEMPTS = 5  # So that a storm in which most requests get through is no outage.
_PROBE_RETRY_SECONDS = 0.1
_FAILURES_OF_AN_OUTAGE = 3
_CALM_SECONDS = 600.0  # A failure after so long without one begins a new outage.
_LONGEST_BACKOFF = 120.0


class BucketHealth:
    """Hears of every retry and reply of one connection."""

    def __init__(self, clock: Clock, events: EventLog | None = None) -> None:
        self.replies, self.uploads = Progress(clock), Progress(clock)
        self.retries = 0
        self.outages_ended = 0  # As far as `watch_reads` can tell.
        self.last_error: str | None = None  # While requests are failing.
        self._clock, self._events = clock, events or EventLog(clock)
        self._lock = threading.Lock()
        self._failing_since = self._last_retry = -math.inf
        self._retries_at_last_upload = 0
        self._read_was_refused = False
        self._reading_since = math.inf

    @property
    def reads_fail(self) -> bool:
        """Whether the input may starve, as far as `watch_reads` can tell."""
        waited = self._clock.monotonic() - self._reading_since
        return self._read_was_refused or waited >= UNANSWERED_SECONDS

    @property
    def uploads_fail(self) -> bool:
        """Whether several requests have failed since the last upload or commit got through."""
        return self.retries - self._retries_at_last_upload >= _FAILURES_OF_AN_OUTAGE

    @property
    def is_failing(self) -> bool:
        """Whether reads or writes are failing just now."""
        return self.reads_fail or self.failing_for() > 0

    @property
    def is_down(self) -> bool:
        """Whether reads or writes keep failing."""
        return self.reads_fail or self.failing_for() >= UNANSWERED_SECONDS

    def failing_for(self) -> float:
        """Returns for how long requests have been retried without one getting through."""
        now = self._clock.monotonic()
        is_failing = self.last_error is not None and now - self._last_retry < _LONGEST_BACKOFF
        return now - self._failing_since if is_failing else 0.0

    def note_retry(self, error: Exception) -> None:
        with self._lock:
            now = self._clock.monotonic()
            if self.last_error is None or now - self._last_retry > _CALM_SECONDS:
                self._failing_since = now
            self.retries += 1
            self.last_error, self._last_retry = str(error), now
        self._events.publish(Retried(str(error), now - self._failing_since))

    def note_reply(self, had_failed: bool) -> None:
        self.replies.advance()
        if had_failed:
            self.last_error = None

    def note_upload(self) -> None:
        self._retries_at_last_upload = self.retries
        self.uploads.advance()

    def probe(self, request: Callable[[], object]) -> bool:
        """Returns whether a request gets through in a few quick attempts."""
        for _ in range(_PROBE_ATTEMPTS):
            try:
                request()
                return True
            except StoreError:
                self._clock.sleep(_PROBE_RETRY_SECONDS)
        return False

    def watch_reads(self, read: Callable[[], object]) -> None:
        """Probes until the clock is cancelled, to notice an outage while nothing else is sent."""
        for _ in ticks(self._clock, PROBE_INTERVAL):
            self._reading_since = self._clock.monotonic()
            was_refused, self._read_was_refused = self._read_was_refused, not self.probe(read)
            self.outages_ended += was_refused and not self._read_was_refused
            self._reading_since = math.inf


def try_a_write(store: Store, name: str) -> None:
    """Raises what a write to `name` would, and writes nothing."""
    with contextlib.suppress(PreconditionFailed):
        store.write(name, Body.of_bytes(b""), if_generation=NO_OBJECTS_GENERATION)
