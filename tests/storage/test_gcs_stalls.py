"""Connections that stop moving, and what closing leaves behind."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.support import VirtualClock, put, retrying
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.storage.pacing import PacedStore, Pacer
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = [pytest.mark.oldest_stack, pytest.mark.timeout(60)]

# Longer than the emulator's pause between trickled bytes, so no socket timeout can end those.
STALL = 0.5


def sockets():
    paths = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return {path for path in paths if "socket:" in path}


@pytest.mark.parametrize(
    ("action", "size"),
    [("stall", 10), ("trickle", 10), ("trickle", 16 * 2**20)],
    ids=["mute", "slow once sent", "slow while sending"],
)
def test_a_stuck_upload_is_cut_and_repeated(emulator, transport, connect, action, size):
    errors = []
    store = retrying(connect(stall_timeout=STALL), errors=errors)
    emulator.set_faults(FaultPlan(Fault(action, name="a$", times=1)))
    assert put(store, "a", bytes(size)).size == size
    assert "stalled" in str(errors[0])


@pytest.mark.parametrize(
    "ask",
    [
        pytest.param(lambda store, info: store.read_all(info) == bytes(1000), id="data"),
        pytest.param(lambda store, info: store.delete("a", info.generation) is None, id="headers"),
    ],
)
def test_a_trickling_reply_on_a_used_connection_is_cut(emulator, transport, connect, ask):
    errors = []
    store = retrying(connect(stall_timeout=STALL), errors=errors)
    info = put(store, "a", bytes(1000))
    errors.clear()
    emulator.set_faults(FaultPlan(Fault("trickle", times=1)))
    assert ask(store, info)
    assert "stalled" in str(errors[0])


def test_time_in_our_own_limiter_is_not_a_stall(connect):
    class SlowClock(VirtualClock):
        def sleep(self, seconds):
            time.sleep(1.5 if seconds > 0 else 0)

    clock = SlowClock()
    pacer = Pacer(RateLimit(bytes_per_second=4096), clock)
    store = PacedStore(connect(stall_timeout=1), pacer, clock, name_interval=0)
    assert put(store, "a", bytes(2 * 4096)).size == 2 * 4096


def test_closing_cuts_requests_and_leaves_no_socket_or_thread(emulator, transport, connect):
    sockets_before, threads_before = sockets(), set(threading.enumerate())
    store = connect(stall_timeout=600)
    emulator.set_faults(FaultPlan(Fault("stall", name="stuck")))
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(put, store, "stuck")
        while not any(request.fault == "stall" for request in emulator.requests()):
            time.sleep(0.01)
        put(store, "leaves an idle connection")
        store.close()
        assert isinstance(stuck.exception(), TransientError)
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(10)
    assert sockets() <= sockets_before
    assert set(threading.enumerate()) <= threads_before
