"""Holds requests and bytes to a RateLimit."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import threading
from typing import Callable, Iterator, TypeVar

from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.pacing import MIN_PACED_CHUNK, Congestion, RateLimit, Schedule
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.store import CHUNK_BYTES, Body, Chunk, ObjectInfo, Store, TransientError
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")


class Pacer:
    """One RateLimit, shared by threads. Turns go in order, but for `urgent` ones."""

    def __init__(self, limit: RateLimit, clock: Clock) -> None:
        self.limit = limit
        self._clock = clock
        self._changed = threading.Condition()
        self._congestion = Congestion()
        self._requests = Schedule(limit.requests_per_second)
        self._bytes = Schedule(limit.bytes_per_second)
        self._waiting: collections.deque[object] = collections.deque()
        self._active = 0

    def with_turns_of_its_own(self) -> Pacer:
        """Shares the rates and the push-back, for requests that may never give their turn back."""
        other = copy.copy(self)
        other._waiting, other._active = collections.deque(), 0
        return other

    def connections_per_host(self) -> int:
        return math.ceil(self.limit.connections_per_host * self._congestion.share)

    @contextlib.contextmanager
    def turn(self, urgent: bool = False) -> Iterator[None]:
        """Surrounds one request, and learns from how it ends."""
        self._take_slot(urgent)
        try:
            self._spend(self._requests, 1)
            yield
        except TransientError as error:
            if error.status in (429, 503):
                with self._changed:
                    self._congestion.pushed_back(self._clock.monotonic())
            raise
        else:
            with self._changed:
                self._congestion.succeeded()
        finally:
            with self._changed:
                self._active -= 1
                self._changed.notify_all()

    def spend_bytes(self, amount: int) -> None:
        self._spend(self._bytes, amount)

    def _spend(self, schedule: Schedule, amount: int) -> None:
        with self._changed:
            delay = schedule.reserve(amount, self._clock.monotonic(), self._congestion.share)
        self._clock.sleep(delay)

    def _take_slot(self, urgent: bool) -> None:
        ticket = object()
        with self._changed:
            self._waiting.insert(0 if urgent else len(self._waiting), ticket)
            try:
                while self._waiting[0] is not ticket or self._active >= self._slots():
                    self._clock.check()
                    self._changed.wait(0.5)
                self._active += 1
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()

    def _slots(self) -> int:
        return math.ceil(self.limit.max_concurrency * self._congestion.share)


class PacedStore(StoreWrapper):
    """Also keeps changes to any one name `name_interval` seconds apart."""

    def __init__(self, inner: Store, limit: RateLimit, clock: Clock, name_interval: float) -> None:
        super().__init__(inner)
        self.pacer = Pacer(limit, clock)
        self._clock = clock
        self._name_interval = name_interval
        self._lock = threading.Condition()
        self.last_sent = -math.inf  # When a part last moved, with none having just failed.
        self.last_reply = -math.inf
        self._parts_failing = False
        self._changing: set[str] = set()
        self._free_at: collections.OrderedDict[str, float] = collections.OrderedDict()
        # Small enough that every connection sends something each second, or servers hang up.
        per_connection = (limit.bytes_per_second or math.inf) / limit.max_concurrency
        self._chunk_size = int(max(MIN_PACED_CHUNK, min(CHUNK_BYTES, per_connection)))

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        is_part = name.startswith(names.PARTS)

        def paced_chunks() -> Iterator[Chunk]:
            for chunk in body.chunks():
                for at in range(0, len(chunk), self._chunk_size):
                    piece = chunk[at : at + self._chunk_size]
                    self.pacer.spend_bytes(len(piece))
                    yield piece
                    if is_part and not self._parts_failing:
                        self.last_sent = self._clock.monotonic()

        failed = True
        try:
            info = super().write(name, body._replace(chunks=paced_chunks), if_generation)
            failed = False
            return info
        finally:
            if is_part:
                self._parts_failing = failed

    def delete(self, name: str, if_generation: int) -> None:
        """Never urgent, or thousands of them would hold a checkpoint's parts up."""
        with self._spaced(name), self.pacer.turn():
            self._inner.delete(name, if_generation)
        self.last_reply = self._clock.monotonic()

    def _around(self, request: Callable[[], T], changes: str | None = None) -> T:
        spacing = contextlib.nullcontext() if changes is None else self._spaced(changes)
        # Or a summary or a commit would queue behind a whole checkpoint's parts.
        urgent = changes is None or not changes.startswith(names.PARTS)
        with spacing, self.pacer.turn(urgent):
            reply = request()
        self.last_reply = self._clock.monotonic()
        return reply

    @contextlib.contextmanager
    def _spaced(self, name: str) -> Iterator[None]:
        """One change of `name` at a time, or two threads would wait out the same second."""
        with self._lock:
            while name in self._changing:
                self._clock.check()
                self._lock.wait(0.5)
            self._changing.add(name)
        try:
            self._clock.sleep(self._free_at.get(name, -math.inf) - self._clock.monotonic())
            yield
        except TransientError as error:
            if error.status is None:  # No reply, so it may have landed.
                self._note_change(name)
            raise
        else:
            self._note_change(name)
        finally:
            with self._lock:
                self._changing.remove(name)
                self._lock.notify_all()

    def _note_change(self, name: str) -> None:
        now = self._clock.monotonic()
        with self._lock:
            self._free_at[name] = now + self._name_interval
            self._free_at.move_to_end(name)
            while next(iter(self._free_at.values())) < now:
                self._free_at.popitem(last=False)
