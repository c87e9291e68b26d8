"""The one layer that repeats failed requests."""

from __future__ import annotations

import random
from typing import Callable, Sequence, TypeVar

from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.retry import RetryPolicy, next_delay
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
    """Repeats what raises TransientError, and tells `on_retry` of each failure it follows up."""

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

    def call(self, attempt: Callable[[], T]) -> T:
        failures, failing_since = 0, 0.0
        while True:
            self._clock.check()
            try:
                return attempt()
            except TransientError as error:
                self._clock.check()
                failures += 1
                if failures == 1:
                    failing_since = self._clock.monotonic()
                failing_for = self._clock.monotonic() - failing_since
                delay = next_delay(
                    self._policy, failures, failing_for, self._rng, error.retry_after
                )
                if delay is None:
                    spent = f"{failures} attempts in {format_seconds(failing_for)}"
                    raise RetriesExhausted(
                        f"{error}; gave up after {spent}", error.status
                    ) from None
                self._on_retry(error)
            self._clock.back_off(delay)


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

    def _find_own_write(self, name: str, size: int, checksum: int, error: StoreError) -> ObjectInfo:
        """A repeat of a write whose reply was lost fails on that write's own result."""
        info = self.stat(name)
        if info is None or (info.size, self.crc_of(info)) != (size, checksum):
            raise error
        return info
