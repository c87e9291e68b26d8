"""The XML API: reads, as TensorFlow makes them, and multipart uploads."""

from __future__ import annotations

import re
import uuid
from dataclasses import dataclass, field
from urllib.parse import unquote
from xml.etree import ElementTree

from tfckpt_hooks.formats import crc
from tfckpt_hooks.testing._server.blobs import Blob
from tfckpt_hooks.testing._server.calls import Call, as_received, target_of, verify_checksum
from tfckpt_hooks.testing._server.replies import ApiError, Reply, xml_reply
from tfckpt_hooks.testing._server.resources import media_reply
from tfckpt_hooks.testing._server.store import Store, Target, check_object_name
from tfckpt_hooks.testing._server.wire import Exchange

_PATH = re.compile(r"/([a-z0-9][a-z0-9._-]*)/(.+)")
_MIN_PART_SIZE = 5 << 20
_MAX_PARTS = 10_000


@dataclass
class _Upload:
    target: Target
    parts: dict[int, Blob] = field(default_factory=dict)


class XmlApi:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads: dict[str, _Upload] = {}

    def route(self, exchange: Exchange) -> Call | None:
        match = _PATH.fullmatch(exchange.path)
        if not match:
            return None
        target = target_of(exchange, match[1], unquote(match[2], errors="strict"))
        method = exchange.method
        steps = {"PUT": self._put_part, "POST": self._complete, "DELETE": self._abort}
        if "uploadId" in exchange.query and method in steps:
            operation, handler = "write", steps[method]
        elif "uploads" in exchange.query and method == "POST":
            operation, handler = "write", self._initiate
        elif method in ("GET", "HEAD"):
            operation, handler = "read" if method == "GET" else "stat", self._read
        else:
            raise ApiError(405, f"The emulator does not support {method} {exchange.path}")
        return Call(
            operation,
            target.bucket,
            target.name,
            lambda: handler(exchange, target),
            carries_data=method == "PUT" and exchange.has_unread_body,
            xml=True,
        )

    def _read(self, exchange: Exchange, target: Target) -> Reply:
        return media_reply(exchange, self._store.read(target))

    def _initiate(self, exchange: Exchange, target: Target) -> Reply:
        _refuse_preconditions(target)
        self._store.require_bucket(target.bucket)
        check_object_name(target.name)
        upload_id = uuid.uuid4().hex
        self._uploads[upload_id] = _Upload(target)
        result = {"Bucket": target.bucket, "Key": target.name, "UploadId": upload_id}
        return xml_reply("InitiateMultipartUploadResult", result)

    def _put_part(self, exchange: Exchange, target: Target) -> Reply:
        upload = self._upload(exchange, target)
        number = int(exchange.query.get("partNumber", 0))
        if not 1 <= number <= _MAX_PARTS:
            raise ApiError(400, f"partNumber must be from 1 to {_MAX_PARTS}.")
        blob = self._store.blobs.write(as_received(exchange, exchange.body()))
        verify_checksum(exchange, [blob])
        upload.parts[number] = blob
        checksum = f"crc32c={crc.to_base64(blob.crc32c)}"
        return Reply(200, {"ETag": _etag(blob), "X-Goog-Hash": checksum})

    def _complete(self, exchange: Exchange, target: Target) -> Reply:
        listed = _listed_parts(exchange.document())
        with self._store.lock:
            parts = self._upload(exchange, target).parts
            if not listed or any(n not in parts or _etag(parts[n]) != tag for n, tag in listed):
                raise ApiError(400, "A listed part was not uploaded.", "InvalidPart")
            blobs = [parts[number] for number, _ in sorted(listed)]
            if any(blob.size < _MIN_PART_SIZE for blob in blobs[:-1]):
                raise ApiError(400, "Only the last part may be under 5 MiB.", "EntityTooSmall")
            stored = self._store.put(target, blobs, {})
            del self._uploads[exchange.query["uploadId"]]
        result = {"Bucket": target.bucket, "Key": target.name}
        reply = xml_reply("CompleteMultipartUploadResult", result)
        reply.headers["X-Goog-Hash"] = f"crc32c={crc.to_base64(stored.crc32c)}"
        reply.headers["X-Goog-Generation"] = str(stored.generation)
        return reply

    def _abort(self, exchange: Exchange, target: Target) -> Reply:
        with self._store.lock:
            self._upload(exchange, target)
            del self._uploads[exchange.query["uploadId"]]
        return Reply(204)

    def _upload(self, exchange: Exchange, target: Target) -> _Upload:
        _refuse_preconditions(target)
        upload = self._uploads.get(exchange.query["uploadId"])
        if upload is None or upload.target != target:
            raise ApiError(404, "The requested upload was not found.", "NoSuchUpload")
        return upload


def _refuse_preconditions(target: Target) -> None:
    if target.if_generation_match is not None:
        raise ApiError(400, "Multipart uploads take no preconditions.", "NotImplemented")


def _etag(blob: Blob) -> str:
    return f'"{blob.crc32c:08x}-{blob.size}"'


def _listed_parts(document: bytes) -> list[tuple[int, str]]:
    try:
        root = ElementTree.fromstring(document)
    except ElementTree.ParseError as error:
        raise ApiError(400, f"Malformed XML: {error}", "MalformedXML") from None
    return [
        (int(part.findtext("{*}PartNumber", "0")), part.findtext("{*}ETag", ""))
        for part in root.iterfind("{*}Part")
    ]
