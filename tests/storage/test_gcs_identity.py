"""Refused tokens, public buckets, quota projects and client certificates, with real google-auth."""

import contextlib
import json
import ssl
import subprocess

import google.auth.exceptions
import google.auth.transport.mtls
import google.oauth2.credentials
import pytest
import requests
from google.auth.compute_engine import _metadata

from tests.storage.support import TOKEN, FakeCredentials, retrying, scripted_server
from tfckpt_hooks.errors import RetriesExhausted, StoreError
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient

pytestmark = pytest.mark.oldest_stack

OBJECT = (200, {}, {"name": "a", "generation": "7"})
GRANTED = (200, {}, {"access_token": TOKEN, "expires_in": 3600})


class VmCredentials(FakeCredentials):
    """Asks a metadata server at `root`, with google-auth's own code."""

    def __init__(self, root):
        super().__init__(TOKEN)
        self.root = root

    def refresh(self, request):
        try:
            _metadata.get(request, "service-accounts/default/token", root=self.root, retry_count=1)
        except google.auth.exceptions.TransportError as error:
            raise google.auth.exceptions.RefreshError(error) from error
        super().refresh(request)


def user_credentials(root):
    return google.oauth2.credentials.Credentials(
        None, refresh_token="r", token_uri=f"{root}token", client_id="i", client_secret="s"
    )


def refusal(status, message):
    return status, {}, {"error": {"message": message}}


class Cloud:
    """A token server and a bucket. The bucket refuses anonymous callers unless `is_public`."""

    def __init__(self):
        self.token_reply, self.object_reply, self.is_public = GRANTED, OBJECT, False
        self.asked = []

    def answer(self, request):
        if request.path.endswith("token"):
            self.asked.append("token")
            status, headers, reply = self.token_reply
            return status, {**headers, "Content-Type": "application/json"}, reply
        is_known = TOKEN in request.headers.get("Authorization", "")
        self.asked.append("signed in" if is_known else "anonymous")
        return self.object_reply if is_known or self.is_public else refusal(401, "Anonymous")


@pytest.fixture
def cloud(monkeypatch):
    cloud = Cloud()
    with scripted_server(cloud.answer) as url, contextlib.ExitStack() as stores:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)

        def open_store(credentials_at, public=False, user_project=None):
            client = GcsClient(30, 1, user_project, credentials_at(f"{url}/"), public)
            store = retrying(GcsStore("bucket", "", client), max_attempts=3)
            return stores.enter_context(contextlib.closing(store))

        cloud.open = open_store
        yield cloud


REFUSALS = [
    (VmCredentials, (403, {}, b"Unable to generate access token"), "Workload Identity"),
    (VmCredentials, (404, {}, b""), "In Colab"),
    (user_credentials, (400, {}, {"error": "invalid_grant"}), "login` again"),
    (user_credentials, (403, {}, {"error": "admin_policy_enforced"}), "admin_policy_enforced"),
]


@pytest.mark.parametrize(("credentials", "reply", "cause"), REFUSALS)
def test_a_refused_token_fails_at_once_with_the_cause(cloud, credentials, reply, cause):
    cloud.token_reply, cloud.is_public = reply, True
    with pytest.raises(StoreError, match=cause):
        cloud.open(credentials).stat("a")
    assert cloud.asked == ["token"]


@pytest.mark.parametrize(("credentials", "reply", "cause"), REFUSALS)
def test_a_public_bucket_is_read_without_the_token(cloud, credentials, reply, cause):
    cloud.token_reply, cloud.is_public = reply, True
    store = cloud.open(credentials, public=True)
    assert store.stat("a") and store.stat("a")
    assert cloud.asked == ["token", "anonymous", "anonymous"]


@pytest.mark.parametrize(("credentials", "reply", "cause"), REFUSALS)
def test_a_private_bucket_gives_the_tokens_failure_until_that_is_mended(
    cloud, credentials, reply, cause
):
    cloud.token_reply = reply
    store = cloud.open(credentials, public=True)
    with pytest.raises(StoreError, match=cause):
        store.stat("a")
    cloud.token_reply = GRANTED
    assert store.stat("a")
    assert cloud.asked == ["token", "anonymous", "token", "signed in"]


@pytest.mark.parametrize("reply", [(429, {}, b""), (502, {}, b""), (200, {}, b"<html>")])
def test_a_token_server_that_is_down_is_waited_for(cloud, reply):
    cloud.token_reply = reply
    with pytest.raises(RetriesExhausted):
        cloud.open(VmCredentials, public=True).stat("a")
    assert cloud.asked == ["token"] * 3


@pytest.mark.parametrize(
    "reply",
    [
        refusal(403, "me does not have serviceusage.services.use access to the project"),
        refusal(400, "User project specified in the request is invalid."),
    ],
)
@pytest.mark.parametrize("user_project", [None, "payer"])
def test_a_refused_project_is_named_for_where_it_was_set(cloud, reply, user_project):
    def credentials(root):
        return google.oauth2.credentials.Credentials(TOKEN, quota_project_id="old-project")

    cloud.object_reply = reply
    with pytest.raises(StoreError) as caught:
        cloud.open(credentials, user_project=user_project).stat("a")
    named = [word in str(caught.value) for word in ("user_project", "old-project", "set-quota")]
    assert named == ([True, False, False] if user_project else [False, True, True])


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """A workload's certificate, which is also the loopback server's."""
    if not hasattr(google.auth.transport.mtls, "should_use_client_cert"):
        pytest.skip("this google-auth knows no workload certificates")
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    config = {"cert_configs": {"workload": {"cert_path": cert, "key_path": key}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("GOOGLE_API_CERTIFICATE_CONFIG", str(tmp_path / "config.json"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", cert)
    for variable in ("STORAGE_EMULATOR_HOST", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.delenv(variable, raising=False)
    return cert, key


def stat_once():
    client = GcsClient(30, 1, None, FakeCredentials(TOKEN))
    with contextlib.closing(GcsStore("bucket", "", client)) as store:
        return store.stat("a")


@pytest.mark.parametrize(("setting", "presented"), [("true", True), (None, True), ("false", False)])
def test_the_client_certificate_is_presented(certificate, monkeypatch, setting, presented):
    tls, peers = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(*certificate)
    tls.load_verify_locations(certificate[0])
    tls.verify_mode = ssl.CERT_OPTIONAL
    if setting:
        monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", setting)

    def answer(request):
        peers.append(bool(request.connection.getpeercert()))
        return OBJECT

    with scripted_server(answer, tls) as url:
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", url)
        assert stat_once()
    assert peers == [presented]


@pytest.mark.parametrize(
    ("use_certificate", "use_endpoint", "is_mutual"),
    [
        ("true", "auto", True),
        ("true", "never", False),
        ("false", "auto", False),
        ("false", "always", True),
    ],
)
def test_the_endpoint_follows_the_certificate(
    certificate, monkeypatch, use_certificate, use_endpoint, is_mutual
):
    def send_nothing(adapter, request, **options):
        raise AssertionError(request.url)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_nothing)
    monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", use_certificate)
    monkeypatch.setenv("GOOGLE_API_USE_MTLS_ENDPOINT", use_endpoint)
    with pytest.raises(AssertionError, match=r"^https://storage\.") as caught:
        stat_once()
    assert ("storage.mtls.googleapis.com/" in str(caught.value)) == is_mutual


def test_a_certificate_that_cannot_be_loaded_is_named(certificate, tmp_path):
    (tmp_path / "key.pem").write_text("garbled")
    with pytest.raises(StoreError, match="client certificate cannot be loaded"):
        GcsClient(30, 1, None, FakeCredentials(TOKEN))
