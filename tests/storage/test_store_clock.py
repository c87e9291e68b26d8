"""Ages are measured on the store's clock, whatever this machine's says."""

import contextlib
import time

import pytest

from tests.storage.support import put, retrying, scripted_server
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient

NOON = 1_577_880_000
AT_NOON = {"Date": "Wed, 01 Jan 2020 12:00:00 GMT"}
EARLIER = {"Date": "Wed, 01 Jan 2020 11:00:00 GMT"}
OBJECT = {"name": "a", "generation": "7", "updated": "2020-01-01T11:50:00.000Z"}


@pytest.fixture
def answering(monkeypatch):
    """Opens a store whose bucket gives these replies in turn."""
    with contextlib.ExitStack() as stack:

        def answering(*replies):
            left = iter(replies)
            url = stack.enter_context(scripted_server(lambda request: next(left)))
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
            store = GcsStore("bucket", "", GcsClient(30, 1, None))
            return stack.enter_context(contextlib.closing(store))

        yield answering


def test_an_age_and_a_retention_period_go_by_the_buckets_date(answering):
    retained = {**OBJECT, "retentionExpirationTime": "2020-01-01T12:30:00.000Z"}
    store = retrying(answering((200, AT_NOON, retained)))
    info = store.stat("a")
    assert info.held
    assert store.now() - info.updated == pytest.approx(600, abs=60)


@pytest.mark.parametrize(
    "reply",
    [
        (200, {**EARLIER, "Age": "3600"}, OBJECT),
        (502, EARLIER, b"<html>"),
        (200, {"Date": "Wed, 01 Jan 99999999999999999999 12:00:00 GMT"}, OBJECT),
        (200, {}, OBJECT),
    ],
)
def test_only_the_buckets_own_date_sets_the_clock(answering, reply):
    store = answering((404, AT_NOON, {}), reply)
    assert store.stat("a") is None
    with contextlib.suppress(TransientError):
        store.stat("a")
    assert store.now() == pytest.approx(NOON, abs=60)


def test_a_date_to_retry_after_is_measured_from_the_replys_own(answering):
    store = answering((503, {**AT_NOON, "Retry-After": "Wed, 01 Jan 2020 12:00:30 GMT"}, {}))
    with pytest.raises(TransientError) as caught:
        store.stat("a")
    assert caught.value.retry_after == 30


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_folder_goes_by_its_file_systems_clock(tmp_path, monkeypatch, skew):
    right, time_ns = time.time(), time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + skew * 10**9)
    monkeypatch.setattr(time, "time", lambda: time_ns() / 1e9 + skew)
    store = retrying(FolderStore(tmp_path, Clock()))
    assert put(store, "a").updated == pytest.approx(right, abs=60)
    assert store.now() == pytest.approx(right, abs=60)
    assert [info.name for info in store.list("")] == ["a"]
