"""The JSON API's uploads: media, multipart and resumable."""

from __future__ import annotations

import re
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator
from urllib.parse import unquote

from tfckpt_hooks.testing._server.blobs import Blob, total_size
from tfckpt_hooks.testing._server.calls import (
    Call,
    as_received,
    attributes_of,
    json_object,
    target_of,
    verify_checksum,
)
from tfckpt_hooks.testing._server.multipart import MultipartBody
from tfckpt_hooks.testing._server.replies import ApiError, Reply, json_reply
from tfckpt_hooks.testing._server.resources import object_resource, resource_reply
from tfckpt_hooks.testing._server.store import Store, Target, check_object_name
from tfckpt_hooks.testing._server.wire import Exchange

_PATH = re.compile(r"/upload/storage/v1/b/([^/]+)/o")
_CONTENT_RANGE = re.compile(r"bytes (?:\*|(\d+)-(-?\d+))/(?:\*|(\d+))")
_CHUNK_MULTIPLE = 256 << 10
_MAX_SESSIONS = 10_000


@dataclass
class _Session:
    target: Target
    metadata: dict[str, Any]
    blobs: list[Blob] = field(default_factory=list)
    result: dict[str, Any] | None = None
    dead: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def kill(self) -> None:
        self.dead, self.blobs = True, []


class Uploads:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sessions: dict[str, _Session] = {}

    def route(self, exchange: Exchange) -> Call | None:
        match = _PATH.fullmatch(exchange.path)
        if not match:
            return None
        bucket = unquote(match[1])
        if "upload_id" in exchange.query:
            return self._route_session(exchange)
        kind = exchange.query.get("uploadType")
        if exchange.method != "POST" or kind not in ("media", "multipart", "resumable"):
            raise ApiError(400, "An upload is a POST of uploadType media, multipart or resumable.")

        metadata: dict[str, Any]
        if kind == "multipart":
            body = MultipartBody(exchange)
            metadata, data, has_data = body.metadata, body.data(), body.has_data
        elif kind == "media":
            metadata = {"contentType": exchange.headers.get("content-type")}
            data, has_data = exchange.body(), exchange.has_unread_body
        else:
            metadata, has_data = json_object(exchange.document()), False
            metadata.setdefault("contentType", exchange.headers.get("x-upload-content-type"))
        name = str(exchange.query.get("name", metadata.get("name", "")))
        target = target_of(exchange, bucket, name)

        def perform() -> Reply:
            self._store.require_bucket(bucket)
            check_object_name(name)
            if kind == "resumable":
                return self._open_session(exchange, target, metadata)
            blobs = [self._store.blobs.write(as_received(exchange, data))]
            verify_checksum(exchange, blobs, metadata.get("crc32c"))
            stored = self._store.put(target, blobs, attributes_of(metadata))
            return resource_reply(exchange, object_resource(stored))

        return Call("write", bucket, name, perform, carries_data=has_data)

    def _open_session(self, exchange: Exchange, target: Target, metadata: dict[str, Any]) -> Reply:
        upload_id = uuid.uuid4().hex
        with self._store.lock:
            self._sessions[upload_id] = _Session(target, metadata)
            if len(self._sessions) > _MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        scheme = "https" if exchange.connection.tunnelled else "http"
        url = f"{scheme}://{exchange.headers.get('host')}{exchange.path}"
        return Reply(200, {"Location": f"{url}?uploadType=resumable&upload_id={upload_id}"})

    def _route_session(self, exchange: Exchange) -> Call:
        session = self._sessions.get(exchange.query["upload_id"])
        if session is None:
            raise ApiError(404, "No such upload session.")
        handler = self._cancel if exchange.method == "DELETE" else self._continue
        return Call(
            "write",
            session.target.bucket,
            session.target.name,
            lambda: handler(exchange, session),
            carries_data=exchange.has_unread_body,
            needs_credentials=False,  # The session's URL is the credential.
        )

    def _cancel(self, exchange: Exchange, session: _Session) -> Reply:
        with session.lock:
            if session.dead or session.result:
                raise ApiError(410, "The upload session is over.")
            session.kill()
        return Reply(499)

    def _continue(self, exchange: Exchange, session: _Session) -> Reply:
        content_range = exchange.headers.get("content-range")
        match = _CONTENT_RANGE.fullmatch(content_range or "bytes */*")
        if not match:
            raise ApiError(400, f"Invalid Content-Range: {content_range}")
        first, last, total = (None if text is None else int(text) for text in match.groups())
        offset = total_size(session.blobs)
        resent = offset - (first or 0)
        # Received outside the lock, so that a stuck request does not block its own retry.
        blob = self._store.blobs.write(as_received(exchange, _skip(exchange.body(), resent)))
        received = exchange.traffic.bytes_in
        if content_range is None:
            total = received

        with session.lock:
            if session.dead:
                raise ApiError(410, "The upload session is over.")
            if session.result:
                return json_reply(session.result)
            if resent < 0:
                raise ApiError(400, f"The upload has only {offset} bytes so far.")
            if content_range and received != (0 if last is None else last + 1 - (first or 0)):
                raise ApiError(400, "The body's length does not match Content-Range.")
            if blob.size and total_size(session.blobs) == offset:
                _check_chunk_end(offset + blob.size, total)
                session.blobs.append(blob)
            size = total_size(session.blobs)
            if size == total:
                return self._finish(exchange, session)
        return Reply(308, {"Range": f"bytes=0-{size - 1}"} if size else {})

    def _finish(self, exchange: Exchange, session: _Session) -> Reply:
        try:
            verify_checksum(exchange, session.blobs, session.metadata.get("crc32c"))
        except ApiError:
            session.kill()
            raise
        stored = self._store.put(session.target, session.blobs, attributes_of(session.metadata))
        session.result, session.blobs = object_resource(stored), []
        return json_reply(session.result)


def _check_chunk_end(end: int, total: int | None) -> None:
    if total is not None and end > total:
        raise ApiError(400, "The upload is longer than its declared size.")
    if end != total and end % _CHUNK_MULTIPLE:
        raise ApiError(400, "Every chunk but the last must be a multiple of 256 KiB.")


def _skip(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[count:] if count > 0 else chunk
        count -= len(chunk)
