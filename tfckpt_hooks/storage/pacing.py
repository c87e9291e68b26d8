"""Holds requests and bytes to a RateLimit."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import threading
from typing import Callable, Iterator, TypeVar

from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.policy.pacing import MIN_PACED_CHUNK, Congestion, RateLimit, Schedule, part_size
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import FairSemaphore
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until
from tfckpt_hooks.storage.store import CHUNK_BYTES, Body, Chunk, ObjectInfo, Store
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")


class Pacer:
    """One RateLimit, shared by threads."""

    def __init__(self, limit: RateLimit, clock: Clock) -> None:
        self.max_concurrency = limit.max_concurrency
        self.bytes_per_second = limit.bytes_per_second or math.inf
        self._connections_per_host = limit.connections_per_host
        self._clock = clock
        self._lock = threading.Lock()
        self._congestion = Congestion()
        self._requests = Schedule(limit.requests_per_second)
        self._bytes = Schedule(limit.bytes_per_second)
        self._turns = FairSemaphore(clock, self._slots)

    def with_turns_of_its_own(self) -> Pacer:
        """Returns a pacer with the same rates, for requests that may never give their turn back."""
        other = copy.copy(self)
        other._turns = FairSemaphore(self._clock, self._slots)
        return other

    def part_size(self, total_bytes: int) -> int:
        return part_size(total_bytes, self.max_concurrency, self.bytes_per_second)

    def connections_per_host(self) -> int:
        return math.ceil(self._connections_per_host * self._congestion.share)

    @contextlib.contextmanager
    def turn(self, urgent: bool = False) -> Iterator[None]:
        """Surrounds one request, and learns from how it ends."""
        with self._turns.take(urgent):
            self._spend(self._requests, 1)
            try:
                yield
            except TransientError as error:
                if error.status in (429, 503):
                    with self._lock:
                        self._congestion.pushed_back(self._clock.monotonic())
                raise
            with self._lock:
                self._congestion.succeeded()

    def spend_bytes(self, amount: int) -> None:
        self._spend(self._bytes, amount)

    def _spend(self, schedule: Schedule, amount: int) -> None:
        with self._lock:
            delay = schedule.reserve(amount, self._clock.monotonic(), self._congestion.share)
        self._clock.sleep(delay)

    def _slots(self) -> int:
        return math.ceil(self.max_concurrency * self._congestion.share)


class PacedStore(StoreWrapper):
    """Holds a store to a Pacer, and keeps changes to one name `name_interval` seconds apart.

    Deletes and bulk writes give way to other requests, or a commit would queue behind thousands.
    """

    def __init__(self, inner: Store, pacer: Pacer, clock: Clock, name_interval: float) -> None:
        super().__init__(inner)
        self._pacer = pacer
        self._clock = clock
        self._name_interval = name_interval
        self._lock = threading.Lock()
        self._changing: dict[str, object] = {}
        self._free_at: collections.OrderedDict[str, float] = collections.OrderedDict()
        # Small enough that every connection sends something each second, or servers hang up.
        per_connection = pacer.bytes_per_second / pacer.max_concurrency
        self._chunk_size = int(max(MIN_PACED_CHUNK, min(CHUNK_BYTES, per_connection)))

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        def paced_chunks() -> Iterator[Chunk]:
            for chunk in body.chunks():
                for at in range(0, len(chunk), self._chunk_size):
                    piece = chunk[at : at + self._chunk_size]
                    self._pacer.spend_bytes(len(piece))
                    yield piece
                    if body.progress:
                        body.progress.note_movement()

        info = None
        try:
            with self._spaced(name), self._pacer.turn(urgent=not body.bulk):
                info = self._inner.write(name, body._replace(chunks=paced_chunks), if_generation)
            return info
        finally:
            if body.progress:
                body.progress.is_failing = info is None

    def delete(self, name: str, if_generation: int) -> None:
        with self._spaced(name), self._pacer.turn():
            self._inner.delete(name, if_generation)

    def _around(self, request: Callable[[], T], changes: str | None = None) -> T:
        spacing = contextlib.nullcontext() if changes is None else self._spaced(changes)
        with spacing, self._pacer.turn(urgent=True):
            return request()

    @contextlib.contextmanager
    def _spaced(self, name: str) -> Iterator[None]:
        """Admits one change of `name` at a time, or two threads would wait out the same second."""
        ticket = object()

        def claim() -> bool:
            return self._changing.setdefault(name, ticket) is ticket

        wait_until(self._clock, claim, LIMITED_ELSEWHERE, self._clock.check)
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
            del self._changing[name]

    def _note_change(self, name: str) -> None:
        now = self._clock.monotonic()
        with self._lock:
            self._free_at[name] = now + self._name_interval
            self._free_at.move_to_end(name)
            while next(iter(self._free_at.values())) < now:
                self._free_at.popitem(last=False)
