import logging
import re
import traceback
from concurrent.futures import ThreadPoolExecutor

import google.auth.exceptions
import pytest
import requests

from tests.storage.support import TOKEN, FakeCredentials, put, retrying
from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.oldest_stack


def test_a_refused_token_is_refreshed_and_the_whole_body_sent_again(emulator, transport, connect):
    store = retrying(connect(credentials=FakeCredentials("expired", TOKEN)))
    put(store, "a", b"x" * 100_000)
    assert [request.status for request in emulator.requests()] == [401, 200]
    assert emulator.read(store.url("a")) == b"x" * 100_000


def test_a_token_refused_on_many_connections_at_once_is_not_fatal(emulator, connect):
    credentials = FakeCredentials(TOKEN)
    credentials.token = "revoked"
    store = retrying(connect(credentials=credentials))
    emulator.set_faults(FaultPlan(latency=0.1))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: put(store, name), "abcdefgh"))
    assert len(emulator.names(store.url(""))) == 8


def test_refreshing_in_vain_ends_but_later_good_credentials_work(emulator, connect):
    store = retrying(connect(credentials=FakeCredentials("bad1", "bad2", "bad3", "bad4", TOKEN)))
    with pytest.raises(StoreError, match=r"trainer@example\.test are refused"):
        put(store, "a")
    put(store, "a")
    assert [request.status for request in emulator.requests()] == [401] * 4 + [200]


def test_an_unreachable_token_server_is_retried(connect):
    credentials = FakeCredentials(google.auth.exceptions.TransportError("no route"), TOKEN)
    assert put(retrying(connect(credentials=credentials)), "a").size == 4


def test_a_revoked_key_fails_at_once(connect):
    credentials = FakeCredentials(google.auth.exceptions.RefreshError("invalid_grant"))
    with pytest.raises(StoreError, match=r"no access token \(invalid_grant"):
        put(retrying(connect(credentials=credentials)), "a")
    assert credentials.refreshes == 1


def test_a_token_that_a_gateway_echoes_reaches_no_error_or_log(connect, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    echo = {"error": {"message": f"token {TOKEN} is not welcome"}}
    monkeypatch.setattr(requests.Response, "json", lambda self: echo)
    with pytest.raises(StoreError, match="<token> is not welcome") as caught:
        put(connect(bucket="absent"), "a")
    printed = traceback.format_exception(caught.type, caught.value, caught.tb)
    assert TOKEN not in "".join(printed) + caplog.text


def test_a_trickling_token_server_is_cut(emulator, connect):
    class Fetching(FakeCredentials):
        def refresh(self, request):
            request(f"{emulator.url}/storage/v1/b/bucket/o/token")
            super().refresh(request)

    emulator.set_faults(FaultPlan(Fault("trickle", name="token", times=1)))
    errors = []
    put(retrying(connect(stall_timeout=0.5, credentials=Fetching(TOKEN)), errors=errors), "a")
    assert re.search("no access token|stalled", str(errors[0]))
