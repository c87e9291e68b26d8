"""What one request's fate does to another's backoff, in virtual time."""

import contextlib

import pytest

from tests.publish.rig.scheduler import EPOCH, ProcessClock, Scheduler
from tests.storage.support import LongestWait
from tfckpt_hooks.errors import RetriesExhausted, TransientError
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.storage.retrying import Retrier


def failing(times, on_attempt=lambda: None, status=503, retry_after=None):
    failures = iter(range(times))

    def attempt():
        on_attempt()
        if next(failures, None) is not None:
            raise TransientError("unavailable", status, retry_after)

    return attempt


def attempts_beside(other_fails, policy, **error):
    """The times of a request that fails six times. Another begins at 8 s."""
    with contextlib.closing(Scheduler()) as time:
        retrier, times = Retrier(RetryPolicy(**policy), ProcessClock(time), LongestWait()), []
        time.spawn(lambda: (time.sleep(8), retrier.call(failing(other_fails))))
        retrier.call(failing(6, lambda: times.append(time.now - EPOCH), **error))
        return times


@pytest.mark.parametrize(
    ("other_fails", "policy", "error", "times"),
    [
        pytest.param(1, {}, {}, [0, 1, 3, 7, 9, 10, 12], id="the other gets over the fault"),
        pytest.param(0, {}, {}, [0, 1, 3, 7, 15, 31, 63], id="the other never met it"),
        pytest.param(1, {}, {"status": 429}, [0, 1, 3, 7, 15, 31, 63], id="429"),
        pytest.param(1, {}, {"retry_after": 9}, [0, 10, 21, 34, 51, 76, 117], id="Retry-After"),
        pytest.param(1, {"max_attempts": 7}, {}, [0, 1, 3, 7, 15, 31, 63], id="counted attempts"),
    ],
)
def test_a_retry_that_works_wakes_the_requests_that_wait(other_fails, policy, error, times):
    assert attempts_beside(other_fails, policy, **error) == pytest.approx(times, abs=1e-3)


def test_the_deadline_holds_while_others_get_through():
    with pytest.raises(RetriesExhausted, match="6 attempts in 10 s"):
        attempts_beside(1, {"deadline": 10})


def test_a_lone_request_is_woken_once_reads_work_again():
    with contextlib.closing(Scheduler()) as time:
        clock, times = ProcessClock(time), []
        retrier = Retrier(RetryPolicy(), clock, LongestWait())

        def request():
            if time.now - EPOCH < 35:
                raise TransientError("unavailable", 503)

        time.spawn(lambda: retrier.health.watch_reads(request))
        retrier.call(lambda: (times.append(time.now - EPOCH), request()))
        clock.cancel()
    assert (times[-2], 35 <= times[-1] <= 37.5) == (31, True)  # The backoff alone would say 63.
