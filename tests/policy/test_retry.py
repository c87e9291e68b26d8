import random

import pytest

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy.retry import RetryPolicy, next_delay


class FixedDraw(random.Random):
    def __init__(self, draw):
        super().__init__()
        self.random = lambda: draw


def delays(policy, draw=1.0, retry_after=None):
    """The waits of a request that always fails at once, up to the eighth."""
    waits = []
    while len(waits) < 8:
        wait = next_delay(policy, len(waits) + 1, sum(waits), FixedDraw(draw), retry_after)
        if wait is None:
            break
        waits.append(wait)
    return waits


@pytest.mark.parametrize(
    ("settings", "draw", "retry_after", "expected"),
    [
        ({}, 1, None, [1, 2, 4, 8, 16, 32, 60, 60]),
        ({}, 0.5, None, [0.5, 1, 2, 4, 8, 16, 30, 30]),
        ({}, 0, None, [0] * 8),
        ({"multiplier": 1}, 1, None, [1] * 8),
        ({"initial_delay": "2m"}, 1, None, [60] * 8),
        ({"max_attempts": 1}, 1, None, []),
        ({"max_attempts": 4, "multiplier": 3}, 1, None, [1, 3, 9]),
        ({"deadline": 10}, 1, None, [1, 2, 4, 3]),
        ({"max_attempts": 3}, 0, 100, [100, 100]),
        ({"max_attempts": 3}, 1, 100, [101, 102]),
        ({"deadline": 10}, 1, float("inf"), [10]),
    ],
)
def test_waits_follow_the_policy(settings, draw, retry_after, expected):
    assert delays(RetryPolicy(**settings), draw, retry_after) == pytest.approx(expected)


def test_jitter_still_fills_the_cap_after_ten_thousand_failures():
    rng = random.Random(0)
    waits = [next_delay(RetryPolicy(), 10_000, 0, rng) for _ in range(1000)]
    assert {int(wait // 10) for wait in waits} == set(range(6))
    assert len(set(waits)) == 1000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial_delay", 0),
        ("max_delay", "soon"),
        ("multiplier", 0.5),
        ("max_attempts", 2.5),
        ("deadline", None),
        ("stall_timeout", -1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SettingError, match=f"RetryPolicy.{name}"):
        RetryPolicy(**{name: value})
