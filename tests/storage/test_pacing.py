import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.support import FrozenClock, VirtualClock, put
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.storage.pacing import PacedStore, Pacer
from tfckpt_hooks.testing import Fault, FaultPlan


def paced(store, clock, name_interval=0, **limits):
    limit = RateLimit(**{"requests_per_second": None, **limits})
    return PacedStore(store, Pacer(limit, clock), clock, name_interval)


@pytest.mark.parametrize("limit", [{"bytes_per_second": 1000}, {"requests_per_second": 1}])
def test_threads_share_one_budget(connect, limit):
    clock = FrozenClock()
    store = paced(connect(), clock, **limit)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: put(store, name, bytes(1000)), "abcde"))
    assert sorted(clock.sleeps) == pytest.approx([0.9, 1.9, 2.9, 3.9])


def test_a_large_body_is_paced_within_its_request(connect):
    clock = VirtualClock()
    put(paced(connect(), clock, bytes_per_second=10_000, max_concurrency=1), "a", bytes(50_000))
    assert clock.now == pytest.approx(3.9)


@pytest.mark.parametrize(("push_backs", "slots"), [(0, 4), (2, 2)])
def test_requests_in_flight_are_limited_and_fewer_after_push_back(push_backs, slots):
    clock = VirtualClock()
    pacer = Pacer(RateLimit(max_concurrency=4, requests_per_second=None), clock)
    for _ in range(push_backs):
        clock.now += 1
        with contextlib.suppress(TransientError), pacer.turn():
            raise TransientError("busy", 503)
    entered = threading.Event()

    def one_more():
        with pacer.turn():
            entered.set()

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as turns:
        for _ in range(slots):
            turns.enter_context(pacer.turn())
        pool.submit(one_more)
        assert not entered.wait(0.1)
    assert entered.is_set()


@pytest.mark.parametrize(("status", "gap"), [(429, 1 / 0.7), (503, 1 / 0.7), (500, 1)])
def test_push_back_slows_requests_until_they_succeed_again(emulator, connect, status, gap):
    clock = VirtualClock()
    store = paced(connect(), clock, requests_per_second=1)
    emulator.set_faults(FaultPlan(Fault("error", status=status, times=1)))
    times = []
    for _ in range(10):
        with contextlib.suppress(TransientError):
            store.stat("a")
        times.append(clock.now)
    assert (times[2] - times[1], times[9] - times[8]) == pytest.approx((gap, 1))


def test_one_name_changes_once_a_second_and_others_do_not_wait(connect):
    clock = VirtualClock()
    store = paced(connect(), clock, name_interval=1)
    info = put(store, "a")
    put(store, "b")
    store.stat("a")
    assert clock.now == 0
    info = store.compose("a", [info], info.generation)
    assert clock.now == 1
    store.delete("a", info.generation)
    assert clock.now == 2


@pytest.mark.parametrize(("action", "wait"), [("lose_reply", 1), ("error", 0)])
def test_a_change_that_may_have_landed_counts(emulator, connect, action, wait):
    clock = VirtualClock()
    store = paced(connect(), clock, name_interval=1)
    emulator.set_faults(FaultPlan(Fault(action, times=1)))
    with pytest.raises(TransientError):
        store.delete("a", 1)
    store.delete("a", 1)
    assert clock.now == wait


def test_threads_take_turns_at_one_name(emulator, connect):
    clock = VirtualClock()
    store = paced(connect(), clock, name_interval=1)
    emulator.set_faults(FaultPlan(latency=0.05))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: store.delete("a", 1), range(3)))
    assert clock.now == 2


@pytest.mark.timeout(60)
def test_cancelling_ends_a_wait_and_hurrying_ends_a_backoff():
    clock = Clock()
    with ThreadPoolExecutor(2) as pool:
        sleep, backoff = pool.submit(clock.sleep, 600), pool.submit(clock.back_off, 600)
        time.sleep(0.01)
        clock.hurry()
        assert backoff.result() is None
        assert not sleep.done()
        clock.cancel()
        assert isinstance(sleep.exception(), Cancelled)


def test_an_urgent_turn_goes_ahead_of_those_that_wait():
    pacer, order, threads = Pacer(RateLimit(max_concurrency=1), Clock()), [], []

    def take(name):
        with pacer.turn(urgent=name == "urgent"):
            order.append(name)

    with pacer.turn():
        for name in ("first", "second", "urgent"):
            threads.append(threading.Thread(target=take, args=[name]))
            threads[-1].start()
            while len(pacer._turns._waiting) < len(threads):
                threads[-1].join(0.01)
    for thread in threads:
        thread.join()
    assert order == ["urgent", "first", "second"]
