"""What one request's fate does to another's backoff."""

import queue
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.support import LongestWait, VirtualClock
from tfckpt_hooks.errors import RetriesExhausted
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.retrying import Retrier
from tfckpt_hooks.storage.store import TransientError

_WELL_AGAIN = [1, 0, 0, 0, 0, 0]  # How often each of some requests fails.


def failing(times, retry_after=None, meanwhile=lambda attempt: None):
    attempts = iter(range(1, times + 2))

    def attempt():
        number = next(attempts)
        meanwhile(number)
        if number <= times:
            raise TransientError("unavailable", 503, retry_after)
        return "done"

    return attempt


def get_through(retrier, *failures):
    for times in failures:
        retrier.call(failing(times))


@pytest.mark.parametrize(
    ("others_fail", "policy", "waits"),
    [
        pytest.param(_WELL_AGAIN, {}, [1, 2, 4, 1, 2], id="the bucket is well again"),
        pytest.param([0] * 20, {}, [1, 2, 4, 8, 16], id="the others never met the fault"),
        pytest.param([1] * 20, {}, [1, 2, 4, 8, 16], id="only some get through"),
        pytest.param(_WELL_AGAIN, {"max_attempts": 6}, [1, 2, 4, 8, 16], id="counted attempts"),
    ],
)
def test_the_waits_of_a_request_that_others_pass_at_its_fourth_attempt(others_fail, policy, waits):
    clock = VirtualClock()
    retrier = Retrier(RetryPolicy(**policy), clock, LongestWait())

    def others(attempt):
        if attempt == 4:
            get_through(retrier, *others_fail)
            del clock.backoffs[3:]

    assert retrier.call(failing(5, meanwhile=others)) == "done"
    assert clock.backoffs == pytest.approx(waits)


def test_the_deadline_holds_while_others_get_through():
    retrier = Retrier(RetryPolicy(deadline=10), VirtualClock(), LongestWait())
    with pytest.raises(RetriesExhausted, match="6 attempts in 10 s"):
        retrier.call(failing(100, meanwhile=lambda _: get_through(retrier, *_WELL_AGAIN)))


class HalfWait(random.Random):
    def random(self):
        return 0.5


@pytest.mark.parametrize(("retry_after", "rest"), [(None, 0.5), (30, 28.5)])
def test_a_wait_that_is_cut_short_is_drawn_again_and_keeps_retry_after(retry_after, rest):
    class Interrupted(VirtualClock):
        def back_off(self, seconds, until=None):
            if seconds == pytest.approx((retry_after or 0) + 25):
                get_through(retrier, *_WELL_AGAIN)
                assert until()
                seconds = 1.5  # With the other request's wait, 2 s have passed.
            super().back_off(seconds)

    clock = Interrupted()
    retrier = Retrier(RetryPolicy(multiplier=50), clock, HalfWait())
    retrier.call(failing(2, retry_after))
    assert clock.backoffs[-2:] == pytest.approx([1.5, rest])


def test_requests_that_get_through_after_an_outage_wake_one_that_sleeps():
    clock, errors = Clock(), queue.SimpleQueue()
    policy = RetryPolicy(initial_delay=0.001, multiplier=1e9, max_delay=3600)
    retrier = Retrier(policy, clock, LongestWait(), errors.put)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(retrier.call, failing(2))
        try:
            for _ in range(2):
                errors.get(timeout=60)
            time.sleep(1.2)  # Past the part of a backoff that nothing cuts short.
            get_through(retrier, *_WELL_AGAIN)
            assert result.result(timeout=60) == "done"
        finally:
            clock.cancel()
