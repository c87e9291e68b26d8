"""Errors that cannot heal fail at once, each with its own remedy. Replies may leave fields out."""

import io
import json

import google.auth.exceptions
import pytest
import requests

from tests.storage.support import FakeCredentials, VirtualClock, put, retrying
from tfckpt_hooks.errors import Forbidden, StoreError
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.testing._server.certificate import tls_context

pytestmark = pytest.mark.oldest_stack


def failure_of(store):
    errors = []
    with pytest.raises(StoreError) as caught:
        put(retrying(store, errors=errors), "a")
    assert errors == []
    return caught.value


def answer_with(monkeypatch, status, document):
    def send(adapter, request, **options):
        response = requests.Response()
        response.status_code, response.request = status, request
        response.raw = io.BytesIO(json.dumps(document).encode())
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)


@pytest.mark.parametrize(
    ("status", "reason", "message", "remedy"),
    [
        (403, "insufficientPermissions", "Provided scope(s) are not authorized", "storage-rw"),
        (403, "forbidden", "Object 'b/a' is under active Temporary hold", "Release it"),
        (403, "retentionPolicyNotMet", "Object 'b/a' cannot be deleted until 2030", "without one"),
        (403, "accountDisabled", "The billing account for the project is disabled", "Turn it on"),
        (403, "vpcServiceControls", "Request is prohibited", "perimeter"),
        (403, "forbidden", "No access to b/orgPolicy-accountDisabled/a", "objectUser"),
        (407, "", "Proxy Authentication Required", "wants a login"),
    ],
)
def test_a_refusal_has_the_remedy_for_its_cause(
    connect, monkeypatch, status, reason, message, remedy
):
    answer_with(
        monkeypatch, status, {"error": {"message": message, "errors": [{"reason": reason}]}}
    )
    error = failure_of(connect())
    assert remedy in str(error)
    assert isinstance(error, Forbidden) == ("roles/" in str(error)) == (remedy == "objectUser")


@pytest.mark.parametrize("ca_file", ["another", "missing", "empty"])
def test_a_certificate_that_cannot_be_checked(connect, monkeypatch, tmp_path, ca_file):
    tls_context(tmp_path / "another")
    (tmp_path / "empty").touch()
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / ca_file))
    assert "REQUESTS_CA_BUNDLE" in str(failure_of(connect()))


def test_a_proxy_that_wants_a_login(connect, monkeypatch):
    def send(*arguments, **options):
        raise requests.exceptions.ProxyError("Tunnel connection failed: 407 at http://me:pw@proxy")

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    message = str(failure_of(connect()))
    assert "wants a login" in message and "me:pw" not in message


def test_a_vm_without_a_service_account(connect):
    error = google.auth.exceptions.RefreshError(
        "Failed to retrieve /instance/service-accounts/default/?recursive=true. Status: 404"
    )
    assert "no service account" in str(failure_of(connect(credentials=FakeCredentials(error))))


@pytest.mark.parametrize("key", ["[]", "{", '{"type": "service_account"}'])
def test_a_key_file_that_is_no_key(tmp_path, monkeypatch, key):
    (tmp_path / "key.json").write_text(key)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(StoreError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        GcsClient(1, 1, None)


def test_a_reply_needs_only_a_name_and_a_generation(connect, monkeypatch):
    store = connect()
    name = store.url("a")[len("gs://bucket/") :]
    answer_with(monkeypatch, 200, {"items": [{"name": name, "generation": "7"}], "prefixes": None})
    (info,) = store.list("")
    assert (info.name, info.size, store.crc_of(info), info.held) == ("a", 0, 0, False)


def test_an_outage_is_waited_out_with_empty_writes(emulator, connect):
    data = bytes(2 * 2**20)
    emulator.set_faults(FaultPlan(Fault("error", operations=["write"], times=10)))
    store = retrying(connect())
    put(store, "a", data)
    assert sum(request.bytes_in for request in emulator.requests()) < 1.1 * len(data)
    assert [info.name for info in store.list("")] == ["a"]


@pytest.mark.parametrize(("status", "waits"), [(503, [0.1, 0.1, 1, 2]), (429, [1, 2, 4, 8])])
def test_each_success_pays_for_one_quick_retry(emulator, connect, status, waits):
    clock = VirtualClock()
    store = retrying(connect(), clock, max_attempts=None)
    put(store, "a"), put(store, "b")
    emulator.set_faults(FaultPlan(Fault("error", status=status, times=4)))
    put(store, "c")
    assert clock.backoffs == pytest.approx(waits)
