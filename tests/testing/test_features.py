"""The kinds of bucket, as Google's documentation describes them."""

import contextlib

import pytest

from tests.testing.client import Client, reason
from tfckpt_hooks.testing import Emulator

_DAY = 86400
_ALL = "gs://bucket/"


@pytest.fixture
def bucket_with(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**features):
            emulator = stack.enter_context(Emulator(tmp_path, name_interval=0, **features))
            return emulator, stack.enter_context(Client(emulator))

        yield start


def test_soft_delete_bills_replaced_and_deleted_objects_until_they_expire(bucket_with):
    emulator, client = bucket_with(soft_delete_seconds=7 * _DAY)
    client.upload("a", b"1" * 100)
    client.upload("a", b"2" * 10)
    emulator.advance(4 * _DAY)
    client.remove("a")
    billed = []
    for _ in range(3):
        billed.append(emulator.billable_bytes(_ALL))
        emulator.advance(4 * _DAY)
    assert billed == [110, 10, 0]


@pytest.mark.parametrize(("consume", "billed"), [(True, 11), (False, 22)])
def test_sources_that_a_compose_deletes_are_not_soft_deleted(bucket_with, consume, billed):
    emulator, client = bucket_with(soft_delete_seconds=_DAY)
    client.upload("log", b"1" * 10)
    client.upload("tail", b"2")
    assert client.compose("log", ["log", "tail"], {"deleteSourceObjects": consume}).ok
    client.remove("tail")
    assert emulator.billable_bytes(_ALL) == billed


@pytest.mark.parametrize(("by_generation", "billed"), [(True, 0), (False, 10)])
def test_versioning_keeps_what_is_not_deleted_by_its_generation(bucket_with, by_generation, billed):
    emulator, client = bucket_with(versioning=True)
    generation = client.upload("a", b"1" * 10).json()["generation"]
    assert client.remove("a", **({"generation": generation} if by_generation else {})).ok
    emulator.advance(1000 * _DAY)
    assert (emulator.names(_ALL), emulator.billable_bytes(_ALL)) == ([], billed)


def test_autoclass_cools_large_unread_objects_beyond_compose(bucket_with):
    emulator, client = bucket_with(autoclass=True)
    for name, size in [("small", 2**17 - 1), ("unread", 2**17), ("read", 2**17)]:
        client.upload(name, bytes(size))
    emulator.advance(20 * _DAY)
    client.read("read")
    emulator.advance(20 * _DAY)
    statuses = [client.compose("b", [name]).status_code for name in ("small", "unread", "read")]
    assert statuses == [200, 400, 200]
    assert client.rewrite("unread", "c").ok


@pytest.mark.parametrize("hold", ["temporaryHold", "eventBasedHold"])
def test_a_held_object_can_be_read_but_not_changed(client, emulator, hold):
    client.upload("a", b"1")
    emulator.update(f"{_ALL}a", **{hold: True})
    for reply in (client.remove("a"), client.upload("a", b"2"), client.compose("a", ["a"])):
        assert reason(reply) == (403, "objectUnderActiveHold")
    assert client.read("a").content == b"1"
    emulator.update(f"{_ALL}a", **{hold: False})
    assert client.remove("a").ok


def test_hierarchical_folders_outlive_their_objects(bucket_with):
    emulator, client = bucket_with(hierarchical=True)
    client.upload("a/b/c", b"1")
    client.remove("a/b/c")
    assert (emulator.names(_ALL), emulator.folders(_ALL)) == ([], ["a/", "a/b/"])
