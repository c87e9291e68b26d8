"""The one layer that repeats failed requests."""

from __future__ import annotations

import collections
import random
import threading
from typing import Callable, Sequence, TypeVar

from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.retry import RetryPolicy, Spells, next_delay
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.storage.clock import Clock
from tfckpt_hooks.storage.store import (
    Body,
    NotFound,
    ObjectInfo,
    PreconditionFailed,
    Store,
    StoreError,
    TransientError,
)
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")


class RetriesExhausted(StoreError):
    """A request kept failing for as long as the RetryPolicy allows."""


class Retrier:
    """Repeats what raises TransientError, and tells `on_retry` of each failure it follows up.

    After an outage, each waiting request would sleep out a delay of up to a minute. So they
    share what they learn, and all backoff starts afresh once the bucket is well again.
    """

    def __init__(
        self,
        policy: RetryPolicy,
        clock: Clock,
        rng: random.Random,
        on_retry: Callable[[TransientError], None] = lambda error: None,
    ) -> None:
        self._policy = policy
        self._clock = clock
        self._rng = rng
        self._on_retry = on_retry
        self._lock = threading.Lock()
        self._spells = Spells()

    def call(self, attempt: Callable[[], T]) -> T:
        failures, failing_since = 0, 0.0
        by_spell: collections.Counter[int] = collections.Counter()
        while True:
            self._clock.check()
            try:
                result = attempt()
            except TransientError as error:
                self._clock.check()
                failures += 1
                if failures == 1:
                    failing_since = self._clock.monotonic()
                failing_for = self._clock.monotonic() - failing_since
                spell, retry_after = self._note_failure(), error.retry_after
                by_spell[spell] += 1
                delay = next_delay(
                    self._policy, by_spell[spell], failing_for, self._rng, retry_after
                )
                if delay is None:
                    spent = f"{failures} attempts in {format_seconds(failing_for)}"
                    raise RetriesExhausted(
                        f"{error}; gave up after {spent}", error.status
                    ) from None
                self._on_retry(error)
            else:
                self._note_success(had_failed=failures > 0)
                return result
            self._back_off(delay, retry_after or 0, spell)

    def _note_failure(self) -> int:
        with self._lock:
            self._spells.failed()
            return self._spells.current

    def _note_success(self, had_failed: bool) -> None:
        if self._policy.max_attempts is None:  # Or shorter waits would use the attempts up sooner.
            with self._lock:
                if self._spells.succeeded(had_failed):
                    self._clock.wake()

    def _back_off(self, delay: float, retry_after: float, spell: int) -> None:
        started = self._clock.monotonic()
        self._clock.back_off(delay, until=lambda: self._spells.current != spell)
        slept = self._clock.monotonic() - started
        if self._spells.current != spell and slept < delay:
            # Drawn anew, or all waiters would return at once.
            rest = max(0, retry_after - slept) + self._rng.uniform(0, self._policy.initial_delay)
            self._clock.back_off(min(rest, delay - slept))


class RetryingStore(StoreWrapper):
    def __init__(self, inner: Store, retrier: Retrier) -> None:
        super().__init__(inner)
        self._retrier = retrier

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        try:
            return super().write(name, body, if_generation)
        except PreconditionFailed as error:
            return self._find_own_write(name, body.size, body.crc, error)

    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        size = sum(source.size for source in sources)
        expected = crc.concatenate((self.crc_of(source), source.size) for source in sources)
        try:
            info = super().compose(name, sources, if_generation, consume)
        except (PreconditionFailed, NotFound) as error:
            info = self._find_own_write(name, size, expected, error)
            if info.generation == if_generation:
                raise  # The same bytes were there already, and nothing was written.
        # Cloud Storage ignores a checksum sent with a compose, so it is checked here.
        if (info.size, self.crc_of(info)) != (size, expected):
            raise StoreError(f"{self.url(name)} does not match the checksums of its parts")
        return info

    def _around(self, request: Callable[[], T], changes: str | None = None) -> T:
        return self._retrier.call(request)

    def _find_own_write(
        self, name: str, size: int, checksum: int | None, error: StoreError
    ) -> ObjectInfo:
        """A repeat of a write whose reply was lost fails on that write's own result."""
        info = self.stat(name)
        if info is None or info.size != size:
            raise error
        if checksum is not None and checksum != self.crc_of(info):
            raise error
        return info
