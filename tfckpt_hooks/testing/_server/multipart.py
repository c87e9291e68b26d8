"""Reads the multipart/related body of an upload without holding its data in memory."""

from __future__ import annotations

import re
from typing import Iterator

from tfckpt_hooks.testing._server.calls import json_object
from tfckpt_hooks.testing._server.replies import ApiError
from tfckpt_hooks.testing._server.wire import Exchange

_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_MAX_PREAMBLE = 1 << 16
_MAX_CLOSING = 256  # A boundary has at most 70 characters.


class MultipartBody:
    """Reads a multipart upload: its metadata at once, and its bytes on demand."""

    def __init__(self, exchange: Exchange) -> None:
        boundary = _BOUNDARY.search(exchange.headers.get("content-type", ""))
        if not boundary:
            raise ApiError(400, "A multipart upload needs a boundary in its Content-Type.")
        delimiter = b"--" + boundary[1].encode("latin-1")
        part_head = re.escape(delimiter) + rb"\r\n((?:[^\r\n]+\r\n)*)\r\n"
        preamble = re.compile(part_head + rb"(.*?)\r\n" + part_head, re.DOTALL)
        self._exchange = exchange
        self._closing = b"\r\n" + delimiter + b"--"

        start = b""
        match = None
        while not match or len(start) < match.end() + len(self._closing):
            piece = exchange.read(512)
            if not piece or len(start) > _MAX_PREAMBLE:
                raise ApiError(400, "A multipart upload needs a metadata part and a media part.")
            start += piece
            match = preamble.search(start)
        self._first_data = start[match.end() :]
        self.has_data = not self._first_data.startswith(self._closing)
        self.metadata = json_object(match[2])
        content_type = re.search(rb"content-type: *([^\r]+)", match[3], re.IGNORECASE)
        if content_type:
            self.metadata.setdefault("contentType", content_type[1].decode("latin-1"))

    def data(self) -> Iterator[bytes]:
        held = self._first_data  # Always ends with enough bytes to hold the closing delimiter.
        for piece in self._exchange.body():
            if len(piece) >= _MAX_CLOSING:
                yield held
                held = piece
            else:
                held += piece
                yield held[:-_MAX_CLOSING]
                held = held[-_MAX_CLOSING:]
        end = held.rfind(self._closing)
        if end < 0:
            raise ApiError(400, "The multipart body has no closing boundary.")
        yield held[:end]
