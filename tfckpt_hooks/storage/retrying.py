"""The one layer that repeats failed requests."""

from __future__ import annotations

import functools
import math
import random
import threading
from typing import Callable, Sequence, TypeVar

from tfckpt_hooks.errors import (
    Forbidden,
    NotFound,
    PreconditionFailed,
    RetriesExhausted,
    StoreError,
    TransientError,
)
from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.retry import Credit, RetryPolicy, next_delay
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.health import BucketHealth, try_a_write
from tfckpt_hooks.storage.store import CHUNK_BYTES, Body, ObjectInfo, PartlyDone, Store
from tfckpt_hooks.storage.wrapper import StoreWrapper

T = TypeVar("T")
_GOOD_NEWS_SECONDS = 2.0


class Retrier:
    """Repeats what raises TransientError, and tells `health` of each failure and reply.

    After an outage, each waiting request would sleep out a delay of up to a minute. So the first
    retry or probe that works wakes the others, and their backoff starts afresh.
    """

    def __init__(
        self,
        policy: RetryPolicy,
        clock: Clock,
        rng: random.Random,
        health: BucketHealth | None = None,
    ) -> None:
        self.clock, self.health = clock, health or BucketHealth(clock)
        self.forbidden_limit = 0.0  # For how long a missing permission is waited for.
        self._policy, self._rng = policy, rng
        self._lock = threading.Lock()
        self._credit = Credit()
        self._recoveries = 0

    def call(self, attempt: Callable[[], T]) -> T:
        clock, failures, quick_retries, backoffs = self.clock, 0, 0, 0
        failing_since = forbidden_since = math.inf
        while True:
            clock.check()
            try:
                result = attempt()
            except (TransientError, Forbidden) as error:
                clock.check()
                now, retry_after = clock.monotonic(), getattr(error, "retry_after", None)
                if isinstance(error, PartlyDone):  # The limits are for requests that get nowhere.
                    failures, quick_retries, backoffs, failing_since = 0, 0, 0, math.inf
                failures, failing_since = failures + 1, min(failing_since, now)
                if isinstance(error, Forbidden):
                    forbidden_since = min(forbidden_since, now)
                    if now - forbidden_since >= self.forbidden_limit:
                        raise
                may_hurry = not (retry_after or error.status in (403, 429))
                is_early = failures == quick_retries + 1 <= Credit.QUICK_RETRIES
                with self._lock:
                    quick = may_hurry and is_early and self._credit.spend()
                quick_retries, backoffs = quick_retries + quick, backoffs + (not quick)
                spent = now - failing_since
                delay = next_delay(self._policy, max(1, backoffs), spent, self._rng, retry_after)
                if delay is None:
                    tries = f"{failures} attempts in {format_seconds(spent)}"
                    raise RetriesExhausted(
                        f"{error}; gave up after {tries}", error.status
                    ) from None
                self.health.note_retry(error)
            else:
                self._note_success(had_failed=failures > 0)
                return result
            if self._back_off(delay * (Credit.SHARE_OF_DELAY if quick else 1), may_hurry):
                backoffs = 0

    def _note_success(self, had_failed: bool) -> None:
        self.health.note_reply(had_failed)
        if self._policy.max_attempts is None:  # Or shorter waits would use the attempts up sooner.
            with self._lock:
                self._credit.earn()
                self._recoveries += had_failed
            if had_failed:
                self.clock.wake()

    def _back_off(self, delay: float, may_hurry: bool) -> bool:
        """Waits, and returns whether another request has got over its failure meanwhile."""

        def recoveries() -> int:
            return self._recoveries + (
                0 if self._policy.max_attempts else self.health.outages_ended
            )

        before = recoveries()
        self.clock.back_off(delay, until=lambda: may_hurry and recoveries() != before)
        return may_hurry and recoveries() != before


class RetryingStore(StoreWrapper):
    def __init__(self, inner: Store, retrier: Retrier) -> None:
        super().__init__(inner)
        self._retrier = retrier
        self._worked_at = -math.inf

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        is_large = body.size > CHUNK_BYTES
        write = self._write_large if is_large else self._inner.write
        try:
            info = self._retrier.call(lambda: write(name, body, if_generation))
        except PreconditionFailed as error:
            info = self._find_own_write(name, body.size, body.crc, error)
        if is_large or body.bulk:
            self._retrier.health.note_upload()
        return info

    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        join = functools.partial(
            super().compose, name, if_generation=if_generation, consume=consume
        )
        return self._join(name, sources, if_generation, join)

    def copy(
        self, name: str, source: ObjectInfo, if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        copy = functools.partial(super().copy, name, if_generation=if_generation, consume=consume)
        return self._join(name, [source], if_generation, lambda known: copy(known[0]))

    def delete(self, name: str, if_generation: int) -> None:
        try:
            super().delete(name, if_generation)
        except PreconditionFailed:
            # Cloud Storage does not say whether an empty name gives 404 or 412.
            if self.stat(name):
                raise

    def _write_large(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        """Writes a large body. A bucket may take it all and then refuse, so in doubt, probes."""
        now = self._retrier.clock.monotonic
        if self._retrier.health.uploads_fail or now() - self._worked_at > _GOOD_NEWS_SECONDS:
            try_a_write(self._inner, f"{name}.probe")
            self._worked_at = now()
        info = self._inner.write(name, body, if_generation)
        self._worked_at = now()
        return info

    def _join(
        self,
        name: str,
        sources: Sequence[ObjectInfo],
        if_generation: int,
        request: Callable[[Sequence[ObjectInfo]], ObjectInfo],
    ) -> ObjectInfo:
        sources = [source._replace(crc=self.crc_of(source)) for source in sources]
        size = sum(source.size for source in sources)
        expected = crc.concatenate((self.crc_of(source), source.size) for source in sources)
        try:
            info = request(sources)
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
        """Returns what our own write stored if only its reply was lost, and else raises `error`."""
        info = self.stat(name)
        if info is None or info.size != size:
            raise error
        if checksum is not None and checksum != self.crc_of(info):
            raise error
        return info
