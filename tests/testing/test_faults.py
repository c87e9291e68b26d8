import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.testing.client import checksum, reason, wait_until
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.testing._faults import load_plan


@pytest.mark.parametrize(
    ("faults", "statuses"),
    [
        ([Fault("error", after=1, times=2)], [404, 503, 503, 404]),
        ([Fault("error", status=429, times=1), Fault("error", status=500)], [429, 500, 500]),
        ([Fault("error", operations=["write", "list"])], [404]),
        ([Fault("error", operations="stat", name=r"\.index$", client="http")], [503]),
        ([Fault("error", name="data")], [404]),
        ([Fault("error", client="tensorflow")], [404]),
        ([Fault("error", rate=0)], [404]),
        ([Fault("error", seconds=600)], [503]),
        ([Fault("error", seconds=0)], [404]),
    ],
)
def test_which_requests_are_hit(emulator, client, faults, statuses):
    emulator.set_faults(FaultPlan(*faults))
    assert [client.stat("a.index").status_code for _ in statuses] == statuses


def test_an_outage_ends(emulator, client):
    emulator.set_faults(FaultPlan(Fault("error", seconds=0.1)))
    wait_until(lambda: client.stat("a").status_code == 404)


def test_the_seed_decides_the_draws(emulator, client):
    def statuses(seed):
        emulator.set_faults(FaultPlan(Fault("error", rate=0.5), seed=seed))
        return [client.stat("a").status_code for _ in range(20)]

    assert statuses(1) == statuses(1) != statuses(2)


def test_an_error_comes_after_the_whole_body(emulator, client):
    emulator.set_faults(
        FaultPlan(Fault("error", times=1, retry_after=3), Fault("error", status=502))
    )
    reply = client.upload("a", bytes(3_000_000))
    assert (reason(reply), reply.headers["Retry-After"]) == ((503, "backendError"), "3")
    assert client.stat("a").text.startswith("<!DOCTYPE html>")
    first, _ = emulator.requests()
    assert (first.operation, first.name, first.status, first.fault) == ("write", "a", 503, "error")
    assert (first.bytes_in > 3_000_000, first.bytes_out) == (True, len(reply.content))
    assert emulator.names("gs://bucket") == []


@pytest.mark.parametrize(("action", "stored"), [("reset", []), ("lose_reply", ["a"])])
def test_dropped_connections(emulator, client, action, stored):
    emulator.set_faults(FaultPlan(Fault(action)))
    with pytest.raises(requests.ConnectionError):
        client.upload("a", b"data")
    assert emulator.names("gs://bucket") == stored
    assert [(r.status, r.fault) for r in emulator.requests()] == [(None, action)]


def test_a_stall_is_mute_and_ends_with_the_plan(emulator, client):
    emulator.set_faults(FaultPlan(Fault("stall")))
    with pytest.raises(requests.ReadTimeout):
        client.upload("a", b"data", timeout=0.2)
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(client.upload, "a", b"data")
        wait_until(lambda: len(emulator.requests()) == 2)
        emulator.set_faults(None)
        assert type(upload.exception()) is requests.ConnectionError
    assert emulator.names("gs://bucket") == []


@pytest.mark.parametrize("operation", ["read", "write"])
def test_a_trickle_keeps_moving_and_ends_with_the_plan(emulator, client, operation):
    def moved():
        return sum(request.bytes_in + request.bytes_out for request in emulator.requests())

    data = bytes(100_000)
    emulator.write("gs://bucket/a", data)
    emulator.set_faults(FaultPlan(Fault("trickle")))
    with ThreadPoolExecutor() as pool:
        arguments = (client.read, "a") if operation == "read" else (client.upload, "a", data)
        transfer = pool.submit(*arguments)
        wait_until(moved)
        before = moved()
        wait_until(lambda: moved() > before)
        assert moved() < 1000
        emulator.set_faults(None)
        assert transfer.result().ok
    assert client.read("a").content == data


def test_a_flipped_byte_is_caught_only_by_a_checksum(emulator, client):
    emulator.set_faults(FaultPlan(Fault("flip_byte", times=2)))
    assert client.upload("empty", b"").ok
    assert client.upload("a", b"data", {"crc32c": checksum(b"data")}).status_code == 400
    assert client.put(client.open_session("a"), b"data").ok
    stored = emulator.read("gs://bucket/a")
    assert sum(a != b for a, b in zip(stored, b"data")) == 1
    assert client.stat("a").json()["crc32c"] == checksum(stored)


def test_latency_and_speed_are_never_beaten(emulator, client):
    emulator.set_faults(FaultPlan(latency=0.05, bytes_per_second=1_000_000))
    for transfer in (lambda: client.upload("a", bytes(100_000)), lambda: client.read("a")):
        started = time.monotonic()
        assert transfer().ok
        assert time.monotonic() - started >= 0.15


@pytest.mark.parametrize(
    "setting",
    [
        {"action": "explode"},
        {"status": 200},
        {"rate": 30},
        {"rate": float("nan")},
        {"times": 1.5},
        {"after": -1},
        {"seconds": "20"},
        {"operations": ["upload"]},
        {"name": "("},
        {"client": "tf"},
        {"retry_after": True},
    ],
)
def test_a_bad_fault_names_the_setting(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Fault(**{"action": "error", **setting})


def test_bad_plans():
    with pytest.raises(TypeError, match="must be a Fault"):
        FaultPlan([Fault("error")])
    with pytest.raises(ValueError, match="bytes_per_second"):
        FaultPlan(bytes_per_second=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Fault("error").rate = 0.5


def test_plans_load_from_json(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text('{"latency": 1, "faults": [{"action": "reset", "operations": ["read"]}]}')
    assert load_plan(path) == FaultPlan(Fault("reset", operations=["read"]), latency=1)
    for text in ("{", "[]", '{"speed": 1}', '{"faults": [{}]}', '{"faults": 3}'):
        path.write_text(text)
        with pytest.raises(ValueError, match=r"plan\.json is not a fault plan"):
            load_plan(path)
