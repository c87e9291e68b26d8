import contextlib
import http.server
import json
import random
import threading

import google.auth.credentials

from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore
from tfckpt_hooks.storage.store import ABSENT, Body

TOKEN = "a-secret-token"


def put(store, name, data=b"data", if_generation=ABSENT):
    return store.write(name, Body.of_bytes(data), if_generation)


class VirtualClock(Clock):
    """Sleeping moves the time on at once. For one thread."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.backoffs = []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(0, seconds)
        self.check()

    def back_off(self, seconds, until=None):
        self.backoffs.append(seconds)
        self.sleep(seconds)


class FrozenClock(Clock):
    """Time stands still, so each sleep says when its thread was told to go on."""

    def __init__(self):
        super().__init__()
        self.sleeps = []

    def monotonic(self):
        return 0.0

    def sleep(self, seconds):
        if seconds > 0:
            self.sleeps.append(seconds)


class LongestWait(random.Random):
    def random(self):
        return 1.0


def retrying(store, clock=None, errors=None, **policy):
    """`store` with retries in virtual time. The failures that it gets over go to `errors`."""
    policy = RetryPolicy(**{"max_attempts": 20, **policy})
    retrier = Retrier(policy, clock or VirtualClock(), LongestWait())
    if errors is not None:
        retrier.health.note_retry = errors.append
    return RetryingStore(store, retrier)


class FakeCredentials(google.auth.credentials.Credentials):
    """Each refresh gives the next of `tokens`, or raises it. The last one repeats."""

    service_account_email = "trainer@example.test"

    def __init__(self, *tokens):
        super().__init__()
        self.tokens = list(tokens)
        self.refreshes = 0
        self._lock = threading.Lock()

    def refresh(self, request):
        with self._lock:
            self.refreshes += 1
            token = self.tokens.pop(0) if len(self.tokens) > 1 else self.tokens[0]
            if isinstance(token, Exception):
                raise token
            self.token = token


@contextlib.contextmanager
def scripted_server(answer, tls=None):
    """Yields a loopback server's URL. `answer(request)` gives the status, headers and JSON."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, reply = answer(self)
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
