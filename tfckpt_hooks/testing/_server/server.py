"""Accepts connections, and takes each request through faults, credentials and an API."""

from __future__ import annotations

import contextlib
import socketserver
import ssl
from http.client import responses
from typing import Any, Callable

from tfckpt_hooks.testing._faults import Fault
from tfckpt_hooks.testing._server.calls import Call
from tfckpt_hooks.testing._server.certificate import GOOGLE_HOSTS, tls_context
from tfckpt_hooks.testing._server.control import obey
from tfckpt_hooks.testing._server.injector import Injector
from tfckpt_hooks.testing._server.json_api import JsonApi
from tfckpt_hooks.testing._server.replies import ApiError, Reply
from tfckpt_hooks.testing._server.request_log import RequestLog
from tfckpt_hooks.testing._server.store import Store
from tfckpt_hooks.testing._server.uploads import Uploads
from tfckpt_hooks.testing._server.wire import Connection, Exchange
from tfckpt_hooks.testing._server.xml_api import XmlApi
from tfckpt_hooks.testing._settings import CONTROL_PATH, HOST, Settings


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, settings: Settings) -> None:
        self.faults = Injector()
        self._settings = settings
        self._log = RequestLog()
        self._store = store = Store(settings)
        apis = (Uploads(store), JsonApi(store, settings.page_size), XmlApi(store))
        self._routers = [api.route for api in apis]
        try:
            self._tls = tls_context(settings.certificate)
            super().__init__((HOST, settings.port), socketserver.BaseRequestHandler)
        except BaseException:
            store.close()
            raise
        self.port: int = self.server_address[1]

    def server_close(self) -> None:
        super().server_close()
        self._store.close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # A peer that goes away or does not speak HTTP just loses its connection.
        with contextlib.suppress(OSError, ValueError):
            connection = Connection(request)
            with contextlib.closing(connection):
                while self._serve(Exchange(connection)):
                    pass

    def _serve(self, exchange: Exchange) -> bool:
        """Answers a request, and returns whether the connection can take another."""
        if exchange.method == "CONNECT":
            return self._open_tunnel(exchange)
        reply = _answer(lambda: self._dispatch(exchange))
        if reply is None:
            exchange.connection.reset_on_close()
            return False
        exchange.discard_body()
        exchange.send(reply)
        return exchange.keep_alive

    def _open_tunnel(self, exchange: Exchange) -> bool:
        """Plays Google's end of the tunnel. Nothing is ever forwarded."""
        if exchange.target not in [f"{host}:443" for host in GOOGLE_HOSTS]:
            exchange.send(ApiError(403, "The emulator only stands in for Cloud Storage.").reply())
            return False
        exchange.connection.start_tls(self._tls)
        return True

    def _dispatch(self, exchange: Exchange) -> Reply | None:
        """Returns the reply, or None to drop the connection."""
        if exchange.path.startswith(CONTROL_PATH):
            return obey(exchange, self._store, self.faults, self._log)
        running = self.faults.running
        exchange.bytes_per_second = running.plan.bytes_per_second
        call = self._route(exchange)
        client = "tensorflow" if exchange.connection.tunnelled else "http"
        fault = running.fault_for(call, client)
        action = fault.action if fault else None
        self._log.add(call, client, action, exchange.traffic)
        exchange.wait(running.plan.latency)

        if fault and action == "error":
            return _injected_error(fault, call)
        if action == "stall":
            while not (running.replaced.is_set() or exchange.connection.hangs_up_within(0.05)):
                pass
        if action in ("stall", "reset"):
            return None
        exchange.trickle_until = running.replaced if action == "trickle" else None
        exchange.corrupt_upload = action == "flip_byte"
        reply = _answer(lambda: self._perform(exchange, call), xml=call.xml)
        return None if action == "lose_reply" else reply

    def _route(self, exchange: Exchange) -> Call:
        for router in self._routers:
            call = router(exchange)
            if call:
                return call
        raise ApiError(404, "Not Found")

    def _perform(self, exchange: Exchange, call: Call) -> Reply:
        if call.needs_credentials:
            tokens, headers = self._settings.tokens, exchange.headers
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if tokens is not None and (scheme.lower() != "bearer" or token not in tokens):
                raise ApiError(401, "Invalid Credentials")
            project = exchange.query.get("userProject") or headers.get("x-goog-user-project")
            if self._settings.requester_pays and not project:
                raise ApiError(
                    400,
                    "Bucket is a requester pays bucket but no user project provided.",
                    "UserProjectMissing",
                )
        return call.perform()


def _answer(attempt: Callable[[], Reply | None], *, xml: bool = False) -> Reply | None:
    """Returns the result of `attempt`, or the error reply for what it raised."""
    try:
        return attempt()
    except ApiError as error:
        return error.reply(xml=xml)
    except (ConnectionError, ssl.SSLError):
        raise
    except ValueError as error:  # Bad JSON, UTF-8 or numbers in the request.
        return ApiError(400, f"Invalid request: {error}").reply(xml=xml)
    except OSError as error:
        return ApiError(500, f"The emulator's own disk failed: {error}").reply(xml=xml)


def _injected_error(fault: Fault, call: Call) -> Reply:
    message = f"{responses.get(fault.status, 'Error')} (from the emulator's fault plan)"
    reply = ApiError(fault.status, message).reply(xml=call.xml)
    if fault.retry_after is not None:
        reply.headers["Retry-After"] = f"{fault.retry_after:g}"
    return reply
