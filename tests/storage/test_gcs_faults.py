"""Refusals, lost replies and damage, over real HTTP."""

import pytest

from tests.storage.support import VirtualClock, put, retrying
from tfckpt_hooks.errors import NotFound, PreconditionFailed, RetriesExhausted, StoreError
from tfckpt_hooks.storage.store import ABSENT
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

pytestmark = pytest.mark.oldest_stack


def test_every_operation_gets_through_a_storm_without_bucket_metadata(emulator, transport, connect):
    errors = []
    store = retrying(connect(), errors=errors)
    emulator.set_faults(FaultPlan(Fault("error", rate=0.4), Fault("reset", rate=0.2), seed=1))
    parts = [put(store, f"part{number}", b"%d" % number) for number in range(7)]
    store.compose("whole", parts, ABSENT)
    for part in store.list("part"):
        store.delete(part.name, part.generation)
    assert store.read_all(store.stat("whole")) == b"0123456"
    assert len(emulator.names(store.url(""))) == 1
    requests = emulator.requests()
    assert len(errors) == sum(1 for request in requests if request.fault) > 5
    assert {r.operation for r in requests} == {"write", "compose", "list", "delete", "stat", "read"}
    assert {r.client for r in requests} == {"tensorflow" if transport == "tls" else "http"}


@pytest.mark.parametrize(
    ("fault", "waits"),
    [
        *(({"status": status}, [1, 2, 4]) for status in (408, 429, 500, 502, 503, 504)),
        ({"status": 429, "retry_after": 30}, [31, 32, 34]),
    ],
)
def test_passing_errors_are_retried_by_one_layer_only(emulator, connect, fault, waits):
    clock = VirtualClock()
    emulator.set_faults(FaultPlan(Fault("error", times=3, **fault)))
    put(retrying(connect(), clock), "a")
    assert clock.backoffs == pytest.approx(waits)
    assert len(emulator.requests()) == 4


@pytest.mark.parametrize(
    ("policy", "spent"),
    [({"max_attempts": 3}, "3 attempts in 3 s"), ({"deadline": 10}, "5 attempts in 10 s")],
)
def test_giving_up_names_the_object_and_the_last_status(emulator, connect, policy, spent):
    emulator.set_faults(FaultPlan(Fault("error")))
    with pytest.raises(RetriesExhausted, match=f"gs://bucket/.*/a: HTTP 503.*{spent}"):
        put(retrying(connect(), **policy), "a")


@pytest.mark.parametrize(
    ("permission", "attempt"),
    [
        ("create", lambda store: put(store, "a")),
        ("get", lambda store: store.stat("a")),
        ("list", lambda store: list(store.list(""))),
        ("delete", lambda store: store.delete("a", 1)),
    ],
)
def test_a_403_fails_at_once_with_identity_and_permission(emulator, connect, permission, attempt):
    emulator.set_faults(FaultPlan(Fault("error", status=403)))
    with pytest.raises(
        StoreError, match=f"trainer@example.test needs storage.objects.{permission}"
    ):
        attempt(retrying(connect()))
    assert len(emulator.requests()) == 1


def test_a_missing_bucket_fails_at_once(emulator, connect):
    store = retrying(connect(bucket="absent"))
    with pytest.raises(NotFound, match="bucket exists"):
        put(store, "a")
    with pytest.raises(NotFound, match="bucket exists"):
        list(store.list(""))
    assert len(emulator.requests()) == 2


def test_requester_pays_works_with_a_project_and_asks_for_one(connect, tmp_path, monkeypatch):
    with Emulator(tmp_path, requester_pays=True, name_interval=0) as paid:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", paid.url)
        with pytest.raises(StoreError, match="Set user_project"):
            put(retrying(connect()), "a")
        assert len(paid.requests()) == 1
        store = connect(user_project="payer")
        store.compose("b", [put(store, "a")], ABSENT)
        assert store.read_all(store.stat("b")) == b"data"
        store.delete("a", store.stat("a").generation)
        assert [info.name for info in store.list("")] == ["b"]


@pytest.mark.parametrize(
    ("change", "left"),
    [
        pytest.param(lambda s, a: put(s, "b", b"new"), {"a": b"old", "b": b"new"}, id="create"),
        pytest.param(lambda s, a: put(s, "a", b"new", a.generation), {"a": b"new"}, id="replace"),
        pytest.param(
            lambda s, a: s.compose("b", [a], ABSENT), {"a": b"old", "b": b"old"}, id="copy"
        ),
        pytest.param(lambda s, a: s.compose("b", [a], ABSENT, True), {"b": b"old"}, id="move"),
        pytest.param(
            lambda s, a: s.compose("a", [a, a], a.generation), {"a": b"oldold"}, id="grow"
        ),
        pytest.param(lambda s, a: s.delete("a", a.generation), {}, id="delete"),
    ],
)
def test_a_lost_reply_is_recognised_as_success(emulator, connect, change, left):
    errors = []
    store = retrying(connect(), errors=errors)
    first = put(store, "a", b"old")
    emulator.set_faults(FaultPlan(Fault("lose_reply", times=1)))
    result = change(store, first)
    assert len(errors) == 1
    assert {info.name: store.read_all(info) for info in store.list("")} == left
    assert result is None or result == store.stat(result.name)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda s, a, part: put(s, "a", b"own", a.generation), id="write"),
        pytest.param(lambda s, a, part: s.compose("a", [part], a.generation), id="compose"),
        pytest.param(lambda s, a, part: s.delete("a", a.generation), id="delete"),
    ],
)
def test_a_rival_write_is_not_taken_for_our_own(emulator, connect, change):
    store = retrying(connect())
    first, part = put(store, "a", b"old"), put(store, "part", b"own")
    emulator.write(store.url("a"), b"foe")
    emulator.set_faults(FaultPlan(Fault("lose_reply", times=1)))
    with pytest.raises(PreconditionFailed):
        change(store, first, part)
    assert emulator.read(store.url("a")) == b"foe"


def test_flipped_bytes_never_go_live(emulator, connect):
    store = retrying(connect(), max_attempts=3)
    first = put(store, "a", b"old")
    emulator.set_faults(FaultPlan(Fault("flip_byte", times=5)))
    with pytest.raises(RetriesExhausted):
        put(store, "a", b"new" * 1000, first.generation)
    assert emulator.read(store.url("a")) == b"old"
    put(store, "a", b"new" * 1000, first.generation)
    assert emulator.read(store.url("a")) == b"new" * 1000


def test_a_compose_that_does_not_add_up_is_an_error(connect):
    store = retrying(connect())
    with pytest.raises(StoreError, match="checksums of its parts"):
        store.compose("whole", [put(store, "part")._replace(crc=1)], ABSENT)
