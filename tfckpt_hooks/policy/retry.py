"""When to try a failed request again, and when to give up."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
from typing import Callable, TypeVar

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy import units

T = TypeVar("T")

_MIN_STALL_TIMEOUT = 0.01
_MAX_STALL_TIMEOUT = 2e6  # A socket takes no longer one.


@dataclasses.dataclass(frozen=True, init=False)
class RetryPolicy:
    """Capped exponential backoff with full jitter. Times are seconds, or text such as "15m".

    Args:
        initial_delay: The longest wait after a request's first failure.
        max_delay: The longest wait after any failure, unless the server asks for more.
        multiplier: How much the longest wait grows with each failure.
        max_attempts: Tries per request, or None to be bound by `deadline` alone.
        deadline: How long to go on without progress. It also bounds recovery, a stuck snapshot
            and the wait for room in the stage.
        stall_timeout: A connection that moves less than 1 MiB in this time is cut and retried.
    """

    initial_delay: float
    max_delay: float
    multiplier: float
    max_attempts: int | None
    deadline: float
    stall_timeout: float

    def __init__(
        self,
        *,
        initial_delay: float | str = 1,
        max_delay: float | str = 60,
        multiplier: float = 2,
        max_attempts: int | None = None,
        deadline: float | str = 6 * 3600,
        stall_timeout: float | str = 60,
    ) -> None:
        if max_attempts is not None:
            max_attempts = units.parse_count(max_attempts, "RetryPolicy.max_attempts")
        vars(self).update(
            initial_delay=units.parse_seconds(initial_delay, "RetryPolicy.initial_delay"),
            max_delay=units.parse_seconds(max_delay, "RetryPolicy.max_delay"),
            multiplier=units.parse_number(multiplier, "RetryPolicy.multiplier"),
            max_attempts=max_attempts,
            deadline=units.parse_seconds(deadline, "RetryPolicy.deadline"),
            stall_timeout=units.parse_seconds(stall_timeout, "RetryPolicy.stall_timeout"),
        )
        if not _MIN_STALL_TIMEOUT <= self.stall_timeout <= _MAX_STALL_TIMEOUT:
            raise SettingError(
                f"RetryPolicy.stall_timeout must be from 0.01 s to 23 days, not {stall_timeout!r}."
            )
        if self.multiplier < 1:
            raise SettingError(f"RetryPolicy.multiplier must be 1 or more, not {multiplier!r}.")


def next_delay(
    policy: RetryPolicy,
    failures: int,
    failing_for: float,
    rng: random.Random,
    retry_after: float | None = None,
) -> float | None:
    """Returns the seconds to wait after a request's `failures`-th failure, or None to give up."""
    time_left = policy.deadline - failing_for
    if time_left <= 0 or (policy.max_attempts is not None and failures >= policy.max_attempts):
        return None
    # In logarithms, since multiplier**failures overflows during a long outage.
    growth = math.log(policy.initial_delay) + (failures - 1) * math.log(policy.multiplier)
    ceiling = math.exp(min(growth, math.log(policy.max_delay)))
    # Jitter comes after the cap and on top of Retry-After, or all waiters would return at once.
    return min((retry_after or 0) + rng.uniform(0, ceiling), time_left)


def retry_at_once(
    action: Callable[[], T], errors: tuple[type[Exception], ...], attempts: int = 3
) -> T:
    """Retries without a backoff, as suits one bad read, which proves nothing."""
    for _ in range(attempts - 1):
        with contextlib.suppress(*errors):
            return action()
    return action()


class Credit:
    """Lets a request that fails among others that work try again almost at once.

    A backoff of seconds is for a bucket that is down. Each success pays for one quick retry, so
    these at most double the requests, and stop by themselves in an outage.
    """

    QUICK_RETRIES = 6  # For one request.
    SHARE_OF_DELAY = 0.1
    _MOST = 16

    def __init__(self) -> None:
        self._retries = 0

    def earn(self) -> None:
        self._retries = min(self._MOST, self._retries + 1)

    def spend(self) -> bool:
        if not self._retries:
            return False
        self._retries -= 1
        return True
