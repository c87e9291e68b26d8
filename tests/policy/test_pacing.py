import pytest

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy.pacing import Congestion, RateLimit, Schedule, part_size
from tfckpt_hooks.policy.units import GIB, MIB


@pytest.mark.parametrize(
    ("rate", "bookings", "waits"),
    [
        pytest.param(None, [(10**9, 0)] * 2, [0, 0], id="unlimited"),
        pytest.param(100, [(100, 0)] * 3, [0, 0.9, 1.9], id="queue"),
        pytest.param(100, [(5, 0)] * 4, [0, 0, 0, 0.05], id="burst"),
        pytest.param(100, [(100, 0), (100, 1), (100, 2)], [0, 0, 0], id="on pace"),
        pytest.param(100, [(100, 0), (100, 60), (100, 60)], [0, 0, 0.9], id="idling earns nothing"),
        pytest.param(100, [(100, 0, 0.5)] * 2, [0, 1.9], id="half share"),
    ],
)
def test_a_schedule_spreads_spending(rate, bookings, waits):
    schedule = Schedule(rate)
    assert [schedule.reserve(*booking) for booking in bookings] == pytest.approx(waits)


@pytest.mark.parametrize(
    ("push_backs", "successes", "share"),
    [
        ([], 5, 1),
        ([0], 0, 0.7),
        ([0, 0, 0.5, 0.99], 0, 0.7),
        ([0, 0.5, 1], 0, 0.49),
        (range(100), 0, 1 / 16),
        ([0], 2, 0.8),
        (range(100), 19, 1),
    ],
)
def test_the_share_is_cut_once_a_second_and_regained_by_steps(push_backs, successes, share):
    congestion = Congestion()
    for now in push_backs:
        congestion.pushed_back(now)
    for _ in range(successes):
        congestion.succeeded()
    assert congestion.share == pytest.approx(share)


@pytest.mark.parametrize(
    ("total", "concurrency", "mebibytes"),
    [(0, 16, 1), (GIB, 16, 10), (GIB, 8, 21), (45 * GIB, 16, 64)],
)
def test_parts_fill_every_connection_within_bounds(total, concurrency, mebibytes):
    assert part_size(total, concurrency) == mebibytes * MIB


def test_limits_take_text():
    typed = RateLimit(bytes_per_second="1.5 GB/s", requests_per_second="50/s")
    assert typed == RateLimit(bytes_per_second=1.5e9, requests_per_second=50)


@pytest.mark.parametrize(
    "name", ["bytes_per_second", "requests_per_second", "max_concurrency", "connections_per_host"]
)
def test_a_limit_of_zero_is_refused_by_name(name):
    with pytest.raises(SettingError, match=f"RateLimit.{name}"):
        RateLimit(**{name: 0})


def test_under_a_byte_limit_a_part_takes_ten_seconds_at_most():
    assert part_size(45_000 * MIB, 16, bytes_per_second=8 * MIB) == 5 * MIB
