"""HTTP/1.1 on one connection, with bodies streamed at a chosen speed.

http.server will not do: it cannot decode TensorFlow's chunked uploads, and it answers
`Expect: 100-continue` before a fault can be chosen.
"""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import struct
import threading
import time
from dataclasses import dataclass
from email.utils import formatdate
from http.client import responses
from typing import Iterator
from urllib.parse import parse_qsl

from tfckpt_hooks.testing._server.blobs import CHUNK_SIZE
from tfckpt_hooks.testing._server.replies import ApiError, Reply

_MAX_LINE = 1 << 16
_MAX_HEADERS = 100
_MAX_DOCUMENT = 4 << 20
_TRICKLE_DELAY = 0.2  # Seconds a byte.
_PACING_SLICE = 0.02  # Seconds' worth of bytes moved at a time.
_PACING_CREDIT = 0.1  # Seconds of lateness that a connection may make up.


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.reader = sock.makefile("rb")
        self.tunnelled = False

    def start_tls(self, context: ssl.SSLContext) -> None:
        self.socket.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self.reader.close()
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.reader = self.socket.makefile("rb")
        self.tunnelled = True

    def read_line(self) -> str:
        line = self.reader.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise ConnectionError("The peer hung up, or sent an endless line")
        return line.decode("latin-1").strip()

    def hangs_up_within(self, seconds: float) -> bool:
        """Watches for the peer's close without reading what it has sent."""
        poller = select.poll()
        poller.register(self.socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(seconds * 1000))

    def reset_on_close(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.reader.close()
            self.socket.close()


class Exchange:
    """One request and its reply. Making one reads the request's head."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.method, self.target, version = connection.read_line().split(" ")
        self.path, _, query = self.target.partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.headers = self._read_headers()
        self.keep_alive = version == "HTTP/1.1" and self._header("connection") != "close"

        self.bytes_per_second: float | None = None
        self.trickle_until: threading.Event | None = None
        self.corrupt_upload = False
        self.traffic = Traffic()

        self._due = time.monotonic()
        self._expects_continue = self._header("expect") == "100-continue"
        self._more_chunks = self._header("transfer-encoding") == "chunked"
        self._unread = 0 if self._more_chunks else int(self.headers.get("content-length", 0))
        if self._unread < 0:
            raise ValueError("Negative Content-Length")

    @property
    def has_unread_body(self) -> bool:
        return self._more_chunks or self._unread > 0

    def read(self, limit: int = CHUNK_SIZE) -> bytes:
        """Returns the next piece of the request's body, which is empty at its end."""
        if self._expects_continue:
            self._expects_continue = False
            self.connection.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._more_chunks and not self._unread:
            self._start_chunk()
        if not self._unread:
            return b""
        size = min(limit, self._unread, self._piece_size())
        piece = self.connection.reader.read(size)
        if len(piece) < size:
            raise ConnectionError("The peer hung up in the middle of its request")
        self._unread -= size
        self.traffic.bytes_in += size
        self._pace(size)
        return piece

    def body(self) -> Iterator[bytes]:
        return iter(self.read, b"")

    def document(self) -> bytes:
        """Returns the whole of a body that is meant to be small."""
        document = bytearray()
        for piece in self.body():
            document += piece
            if len(document) > _MAX_DOCUMENT:
                raise ApiError(400, "The request body is too large.")
        return bytes(document)

    def discard_body(self) -> None:
        while self.read():
            pass

    def send(self, reply: Reply) -> None:
        lines = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Error')}"]
        lines += [f"{name}: {value}" for name, value in reply.headers.items()]
        lines += [f"Date: {formatdate(usegmt=True)}", f"Content-Length: {reply.length}", "", ""]
        head = "\r\n".join(lines).encode()
        self.traffic.status = reply.status
        if self.method == "HEAD" or not reply.length:
            for piece in self._paced(head):  # With no body, only the head can trickle.
                self.connection.socket.sendall(piece)
            return
        self.connection.socket.sendall(head)
        for chunk in reply.chunks:
            for piece in self._paced(chunk):
                self.traffic.bytes_out += len(piece)
                self.connection.socket.sendall(piece)

    def _header(self, name: str) -> str:
        return self.headers.get(name, "").lower()

    def _read_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MAX_HEADERS):
            name, _, value = self.connection.read_line().partition(":")
            if not name:
                return headers
            name, value = name.lower(), value.strip()
            repeated = name == "x-goog-hash" and name in headers
            headers[name] = f"{headers[name]},{value}" if repeated else value
        raise ValueError("Too many headers")

    def _start_chunk(self) -> None:
        # The line end that closes the previous chunk reads as an empty line.
        line = self.connection.read_line() or self.connection.read_line()
        self._unread = int(line.partition(";")[0], 16)
        if self._unread <= 0:
            self._unread, self._more_chunks = 0, False
            self._read_headers()

    def _paced(self, chunk: bytes) -> Iterator[memoryview]:
        rest = memoryview(chunk)
        while rest:
            piece = rest[: self._piece_size()]
            self._pace(len(piece))
            yield piece
            rest = rest[len(piece) :]

    def _trickling(self) -> bool:
        return self.trickle_until is not None and not self.trickle_until.is_set()

    def _piece_size(self) -> int:
        if self._trickling():
            return 1
        if self.bytes_per_second is None:
            return CHUNK_SIZE
        return min(CHUNK_SIZE, max(1, int(self.bytes_per_second * _PACING_SLICE)))

    def _pace(self, size: int) -> None:
        if self._trickling():
            if self.connection.hangs_up_within(_TRICKLE_DELAY):
                raise ConnectionError("The peer gave up")
        elif self.bytes_per_second is not None:
            # Sleeping size/speed each time would add our own work to it. Keep a schedule.
            now = time.monotonic()
            self._due = max(self._due, now - _PACING_CREDIT) + size / self.bytes_per_second
            time.sleep(max(0.0, self._due - now))

    def wait(self, seconds: float) -> None:
        """Sleeps, without earning the right to go faster afterwards."""
        if seconds:
            time.sleep(seconds)
            self._due += seconds


@dataclass
class Traffic:
    """What has crossed the wire so far. The request log outlives the exchange with only this."""

    status: int | None = None
    bytes_in: int = 0
    bytes_out: int = 0
