"""What one request's fate does to another's backoff."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.storage.support import LongestWait, VirtualClock
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.storage.clock import Cancelled, Clock
from tfckpt_hooks.storage.retrying import Retrier, RetriesExhausted
from tfckpt_hooks.storage.store import TransientError


def failing(times, retry_after=None, meanwhile=lambda attempt: None):
    attempts = iter(range(1, times + 2))

    def attempt():
        number = next(attempts)
        meanwhile(number)
        if number <= times:
            raise TransientError("unavailable", 503, retry_after)
        return "done"

    return attempt


def waits_beside(other_fails, **policy):
    """Of a request that fails five times. Another comes and goes during its fourth attempt."""
    clock = VirtualClock()
    retrier = Retrier(RetryPolicy(**policy), clock, LongestWait())

    def other(attempt):
        if attempt == 4:
            retrier.call(failing(other_fails))
            del clock.backoffs[3:]

    assert retrier.call(failing(5, meanwhile=other)) == "done"
    return clock.backoffs


def test_backoff_starts_afresh_when_another_failed_request_gets_through():
    assert waits_beside(other_fails=1) == pytest.approx([1, 2, 4, 1, 2])


def test_a_request_that_never_failed_says_nothing_of_the_fault():
    assert waits_beside(other_fails=0) == pytest.approx([1, 2, 4, 8, 16])


def test_counted_attempts_keep_their_full_waits():
    assert waits_beside(other_fails=1, max_attempts=6) == pytest.approx([1, 2, 4, 8, 16])


def test_the_deadline_holds_while_others_get_through():
    retrier = Retrier(RetryPolicy(deadline=10), VirtualClock(), LongestWait())
    with pytest.raises(RetriesExhausted, match="6 attempts in 10 s"):
        retrier.call(failing(100, meanwhile=lambda _: retrier.call(failing(1))))


@contextlib.contextmanager
def asleep(request, failures):
    """Yields a retrier, and the result to come of a request that has begun a wait of an hour."""
    clock, errors = Clock(), queue.SimpleQueue()
    policy = RetryPolicy(initial_delay=0.001, multiplier=1e9, max_delay=3600)
    retrier = Retrier(policy, clock, LongestWait(), errors.put)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(retrier.call, request)
        try:
            for _ in range(failures):
                errors.get(timeout=60)
            yield retrier, result
        finally:
            clock.cancel()


def test_the_first_request_through_after_an_outage_wakes_the_others():
    with asleep(failing(2), failures=2) as (retrier, result):
        retrier.call(failing(1))
        assert result.result(timeout=60) == "done"


def test_retry_after_is_waited_out_whatever_others_meet():
    with asleep(failing(1, retry_after=3600), failures=1) as (retrier, result):
        retrier.call(failing(1))
        wait([result], timeout=0.2)
    assert isinstance(result.exception(), Cancelled)
