"""Single attempts at HTTP requests to Cloud Storage, with failures sorted by what to do next."""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import json
import re
import shlex
import threading
import time
from typing import Any, Iterator, Mapping, NamedTuple

import google.auth.credentials
import google.auth.exceptions
import requests
import urllib3
from google.auth.transport.requests import AuthorizedSession, Request

from tfckpt_hooks.errors import Forbidden, NotFound, PreconditionFailed, StoreError, TransientError
from tfckpt_hooks.storage import remedies
from tfckpt_hooks.storage.credentials import find_client_certificate
from tfckpt_hooks.storage.remedies import redact
from tfckpt_hooks.storage.watchdog import Watch, Watchdog, WatchedAdapter

# A token revoked early fails every request in flight, so one 401 proves nothing. This many in
# a row, each followed by a refresh, prove that refreshing does not help.
_MAX_REFRESHES = 3
_DATE_SLACK = 2.0
_BODY_CHUNK = 8 * 2**20  # By default, 10 KiB at a time would hold the GIL for most of a read.
_QUOTA_PROJECT = re.compile("serviceusage|quota project|user project .*invalid", re.IGNORECASE)
_PERMISSIONS = {
    "read": "storage.objects.get",
    "list": "storage.objects.list",
    "write": "storage.objects.create (and storage.objects.delete, to replace)",
    "delete": "storage.objects.delete",
}


class Reply(NamedTuple):
    """A successful reply, with as much of a `requests.Response` as google-cloud-storage reads."""

    status_code: int
    content: bytes
    document: dict[str, Any]

    def json(self) -> dict[str, Any]:
        return self.document


class GcsSession:
    """Signs requests and cuts those that stall. With `public`, it does without a refused token."""

    def __init__(
        self,
        stall_timeout: float,
        connections: int,
        user_project: str | None,
        credentials: Any,
        public: bool,
    ) -> None:
        self.stall_timeout = stall_timeout
        self._credentials = credentials
        self._public = public
        self._billing = {"userProject": user_project} if user_project else {}
        self._refreshes = 0
        self._clock_offset: float | None = None  # From monotonic time to the bucket's.
        self._no_token: StoreError | None = None  # Why requests go anonymously.
        self._attempt = threading.local()
        self._watchdog = Watchdog(stall_timeout)
        self._anonymous_session, self._token_session = requests.Session(), requests.Session()
        self._token_session.hooks["response"].append(self._note_token_reply)
        # Its own repeat after a 401 would resend a body that is already used up.
        self._session = AuthorizedSession(
            self._credentials, refresh_status_codes=(), auth_request=Request(self._token_session)
        )
        tls = find_client_certificate()
        self.is_mtls = tls is not None  # The library chooses the endpoint by it.
        # A token server can stall too.
        self._sessions = (self._session, self._anonymous_session, self._token_session)
        for session in self._sessions:
            session.mount("http://", WatchedAdapter(connections))
            session.mount("https://", WatchedAdapter(connections, tls))

    @contextlib.contextmanager
    def attempt(self, action: str, url: str) -> Iterator[None]:
        """Says what this thread's requests are for, which their errors then name."""
        self._attempt.action, self._attempt.url = action, url
        self._attempt.failed = f"cannot {action} {url}"
        try:
            yield
        except (KeyError, TypeError) as error:
            raise TransientError(f"cannot {action} {url}: a garbled reply ({error!r})") from None

    def request(self, method: str, url: str, **options: Any) -> Reply:
        """Sends one request, within an `attempt`. It takes options of `requests` and `_send`."""
        options.update(method=method, url=url, timeout=self.stall_timeout, stream=True)
        options["params"] = {**options.get("params", {}), **self._billing}
        no_token, self._attempt.token_status = self._no_token, None
        if no_token is None:
            try:
                return self._send(self._session, **options)
            except google.auth.exceptions.GoogleAuthError as error:
                no_token = self._token_failure(error)
            if isinstance(no_token, TransientError) or not self._public:
                raise no_token
            self._no_token = no_token
        try:
            return self._send(self._anonymous_session, **options)
        except StoreError as error:
            if error.status != 401 and not isinstance(error, Forbidden):
                raise
        self._no_token = None  # It is not public, so the next request asks for a token again.
        raise no_token

    def now(self) -> float:
        """Returns the time on the bucket's clock, as its replies have told it."""
        offset = self._clock_offset
        return time.time() if offset is None else time.monotonic() + offset

    def close(self) -> None:
        self._watchdog.cut_all()
        for session in self._sessions:
            session.close()

    def _send(
        self, session: Any, watch: Watch | None = None, is_media: bool = False, **options: Any
    ) -> Reply:
        watch, failed = watch or Watch(self.stall_timeout), self._attempt.failed
        try:
            with self._watchdog.watching(watch):
                response = session.request(**options)
                self._note_time(response)
                if not 200 <= response.status_code < 300:
                    raise self._refusal(response)
                body = b"".join(response.iter_content(_BODY_CHUNK))
            document = {} if is_media or options["method"] == "DELETE" else _parse_object(body)
        except google.auth.exceptions.GoogleAuthError:
            raise  # Some are ValueErrors too.
        except (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError) as e:
            stalled = watch.was_cut or "timed out" in str(e)
            cause = "the connection stalled" if stalled else redact(_causes(e)[-1])
            remedy = remedies.look_up(remedies.CONNECTION, f"{type(e).__name__}: {e}")
            if remedy:
                raise StoreError(f"{failed}: {cause}. {remedy}") from None
            raise TransientError(f"{failed}: {cause}") from None
        if watch.was_cut:  # A reply that was cut short can pass for a whole one.
            raise TransientError(f"{failed}: the connection stalled")
        self._refreshes = 0
        return Reply(response.status_code, body, document)

    def _note_token_reply(self, response: Any, **options: Any) -> None:
        self._attempt.token_status = response.status_code  # google-auth's errors leave it out.

    def _token_failure(self, error: Exception) -> StoreError:
        """Tells a token server that is down from one that refuses."""
        message = f"{self._attempt.failed}: no access token ({redact(error)})"
        status = self._attempt.token_status
        remedy = remedies.look_up(remedies.TOKEN, str(error))
        if remedy:
            return StoreError(f"{message}. {remedy}")
        was_refused = status and 400 <= status < 500 and status not in (408, 429)
        # google-auth raises its TransportError also for a refusal of the metadata server.
        outages = requests.RequestException if status else google.auth.exceptions.TransportError
        if (
            (status and not was_refused)
            or getattr(error, "retryable", False)
            or any(isinstance(cause, outages) for cause in _causes(error))
        ):
            return TransientError(message)
        return Forbidden(
            f"{message}. Check that this account may get tokens: with Workload Identity, that it "
            f"is bound to a service account. Or use another. {remedies.SIGN_IN}",
            403,
        )

    def _note_time(self, response: Any) -> None:
        # A cache repeats an old date, and a gateway's error has the gateway's.
        if "Age" in response.headers or not (response.ok or response.status_code in (404, 412)):
            return
        date = _parse_date(response.headers.get("Date", ""))
        # A date is rounded down to the second, which should not set the clock back.
        if date and (self._clock_offset is None or not 0 <= self.now() - date < _DATE_SLACK):
            self._clock_offset = date - time.monotonic()

    def _refusal(self, response: Any) -> StoreError:
        """Returns the error for a reply that is no success, with its remedy."""
        action, url = self._attempt.action, self._attempt.url
        token = response.request.headers.get("Authorization", "").partition(" ")[2]
        status: int = response.status_code
        reason, detail = _explanation(response, token)
        message = f"{self._attempt.failed}: HTTP {status} ({detail})"
        corrupted = status == 400 and re.search("crc32c|checksum", detail, re.IGNORECASE)
        if status in (408, 409, 429) or status >= 500 or corrupted or "ateLimitExceeded" in reason:
            return TransientError(message, status, _retry_after(response.headers, self.now()))
        if status == 401:
            return self._unauthorized(message, token)
        self._refreshes = 0
        if status == 404:
            if action in ("list", "write"):
                message += ". Check that the bucket exists"
            return NotFound(message, status)
        if status == 412 and "orgPolicy" not in reason:
            return PreconditionFailed(message, status)
        words = re.sub(r"[^ ]*/[^ ]*", "", detail)  # Not the object's name, which may hold any.
        if _QUOTA_PROJECT.search(words) and not self._billing:
            project = getattr(self._credentials, "quota_project_id", None) or "none"
            return (Forbidden if status == 403 else StoreError)(
                f"{message}. {self._identity()} needs serviceusage.services.use on the quota "
                f"project of the credentials ({project}). Or choose another, with `gcloud auth "
                "application-default set-quota-project PROJECT`",
                status,
            )
        remedy = remedies.look_up(remedies.REFUSAL, f"HTTP {status} {reason} {words}")
        if remedy:
            return StoreError(
                f"{message}. {remedy.replace(' URL ', f' {shlex.quote(url)} ')}", status
            )
        if status != 403:
            return StoreError(message, status)
        if "serviceusage" in words:
            needs = "serviceusage.services.use on user_project"
        else:
            needs = f"{_PERMISSIONS[action]}; roles/storage.objectUser on the bucket grants it"
        return Forbidden(f"{message}. {self._identity()} needs {needs}", status)

    def _unauthorized(self, message: str, refused_token: str) -> StoreError:
        anonymous = isinstance(self._credentials, google.auth.credentials.AnonymousCredentials)
        hopeless = self._refreshes >= _MAX_REFRESHES
        # Also when giving up, or a later request would never get past the refused token.
        if not anonymous and refused_token == _as_text(self._credentials.token):
            self._refreshes += 1
            self._credentials.token = None  # The next request fetches a new one.
        if anonymous:
            return StoreError(f"{message}. An anonymous caller is refused. {remedies.SIGN_IN}", 401)
        if hopeless:
            return StoreError(f"{message}. The credentials of {self._identity()} are refused", 401)
        return TransientError(message, 401)

    def _identity(self) -> str:
        if isinstance(self._credentials, google.auth.credentials.AnonymousCredentials):
            return "An anonymous caller"
        account = getattr(self._credentials, "service_account_email", None)
        return str(account or getattr(self._credentials, "account", None) or "The signed-in user")


def _parse_object(body: bytes) -> dict[str, Any]:
    """Parses a JSON object, and leaves out its nulls, which the library takes for values."""
    document = json.loads(body)
    if not isinstance(document, dict):
        raise ValueError("the reply is no JSON object")
    return {key: value for key, value in document.items() if value is not None}


def _explanation(response: Any, token: str) -> tuple[str, str]:
    """Returns a refusal's reason code and message. A gateway's HTML is left out."""
    try:
        error = response.json()["error"]
        reasons = " ".join(item.get("reason", "") for item in error.get("errors", []))
        return reasons, redact(error["message"], token)
    except (ValueError, LookupError, TypeError, AttributeError):
        plain = response.text if "<" not in response.text else ""
        return "", redact(plain or response.reason, token)


def _retry_after(headers: Mapping[str, str], now: float) -> float | None:
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    date = _parse_date(value)
    return max(0.0, date - (_parse_date(headers.get("Date", "")) or now)) if date else None


def _parse_date(header: str) -> float | None:
    try:
        date = email.utils.parsedate_tz(header)
        return email.utils.mktime_tz(date) if date else None
    except (ValueError, OverflowError):
        return None


def _as_text(token: str | bytes | None) -> str | None:
    return token.decode() if isinstance(token, bytes) else token  # A self-signed one is bytes.


def _causes(error: BaseException) -> list[BaseException]:
    """Returns the error and those that led to it, the root last."""
    cause = error.__cause__ or error.__context__
    return [error, *(_causes(cause) if cause else [])]
