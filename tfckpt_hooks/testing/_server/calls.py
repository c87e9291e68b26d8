"""A request once it is understood, and the parsing that the APIs share."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence

from tfckpt_hooks.formats import crc
from tfckpt_hooks.testing._server.blobs import Blob, total_crc32c
from tfckpt_hooks.testing._server.replies import ApiError, Reply
from tfckpt_hooks.testing._server.store import Target
from tfckpt_hooks.testing._server.wire import Exchange

_WRITABLE_FIELDS = ("contentType", "cacheControl", "contentEncoding", "metadata")


@dataclass(frozen=True)
class Call:
    """What a request asks for, known before anything is done so that a fault can be chosen."""

    operation: str
    bucket: str
    name: str
    perform: Callable[[], Reply]
    carries_data: bool = False
    needs_credentials: bool = True
    xml: bool = False


def optional_int(value: Any) -> int | None:
    return None if value is None else int(value)


def target_of(exchange: Exchange, bucket: str, name: str) -> Target:
    query = exchange.query
    match = query.get("ifGenerationMatch", exchange.headers.get("x-goog-if-generation-match"))
    return Target(bucket, name, optional_int(query.get("generation")), optional_int(match))


def json_object(text: bytes) -> dict[str, Any]:
    document = json.loads(text or b"{}")
    if not isinstance(document, (dict, type(None))):
        raise ApiError(400, "The request body must be a JSON object.")
    return document or {}


def attributes_of(resource: dict[str, Any]) -> dict[str, Any]:
    return {field: resource[field] for field in _WRITABLE_FIELDS if resource.get(field)}


def as_received(exchange: Exchange, data: Iterable[bytes]) -> Iterator[bytes]:
    """Yields an upload's data, with the first byte flipped if a fault says so."""
    for chunk in data:
        if chunk and exchange.corrupt_upload:
            exchange.corrupt_upload = False
            yield bytes([chunk[0] ^ 0xFF]) + chunk[1:]
        else:
            yield chunk


def verify_checksum(exchange: Exchange, blobs: Sequence[Blob], declared: str | None = None) -> None:
    """Checks the CRC32C in X-Goog-Hash, and the one `declared` in the object's metadata."""
    hashes = (entry.strip() for entry in exchange.headers.get("x-goog-hash", "").split(","))
    claims = [entry[len("crc32c=") :] for entry in hashes if entry.startswith("crc32c=")]
    actual = crc.to_base64(total_crc32c(blobs))
    for claim in [*claims, declared]:
        if claim not in (None, actual):
            raise ApiError(
                400, f'Provided CRC32C "{claim}" doesn\'t match calculated CRC32C "{actual}".'
            )
