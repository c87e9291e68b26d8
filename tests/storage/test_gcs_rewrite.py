"""A large copy takes several rewrite calls, each of which gives a token for the next."""

import contextlib

import pytest

from tests.storage.support import retrying
from tfckpt_hooks.errors import RetriesExhausted
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.storage.store import ABSENT, ObjectInfo
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

pytestmark = pytest.mark.oldest_stack

DATA = b"bytes" * 2**20


@pytest.fixture(scope="module")
def shared_emulator(tmp_path_factory):
    with Emulator(tmp_path_factory.mktemp("gcs"), name_interval=0) as emulator:
        emulator.create_bucket("other")
        emulator.write("gs://other/a", DATA)
        yield emulator


def copy(emulator, name, *faults):
    source = ObjectInfo("a", len(DATA), int(emulator.describe("gs://other/a")["generation"]), 0, 0)
    emulator.set_faults(FaultPlan(*faults))
    store = retrying(GcsStore("bucket", "", GcsClient(30, 1, None)), max_attempts=3)
    with contextlib.closing(store):
        return store.copy_from(name, "gs://other/a", source, ABSENT)


def failing(after, status):
    return Fault("error", status=status, after=after, times=1)


@pytest.mark.parametrize(
    ("faults", "statuses"),
    [
        ([failing(3, 503)], [200, 200, 200, 503, 200, 200]),
        ([failing(n, 429) for n in range(1, 5)], [200, 429] * 4 + [200]),
        ([failing(2, 503), failing(2, 410)], [200, 200, 503, 410, 200, 200, 200, 200, 200]),
    ],
)
def test_a_copy_goes_on_from_its_token_unless_that_has_expired(emulator, faults, statuses):
    name = f"b{len(faults)}"
    assert copy(emulator, name, *faults).size == len(DATA)
    assert [request.status for request in emulator.requests()] == statuses
    assert emulator.read(f"gs://bucket/{name}") == DATA


def test_a_copy_that_gets_no_further_gives_up(emulator):
    with pytest.raises(RetriesExhausted):
        copy(emulator, "c", Fault("error", after=2))
    assert [request.status for request in emulator.requests()] == [200, 200, 503, 503, 503]
    assert emulator.names("gs://bucket/c") == []
