"""Objects as clients see them: JSON resources and downloads."""

from __future__ import annotations

import re
import time
from typing import Any

from tfckpt_hooks.formats import crc
from tfckpt_hooks.testing._server.blobs import read_range
from tfckpt_hooks.testing._server.catalog import StoredObject
from tfckpt_hooks.testing._server.replies import ApiError, Reply, json_reply
from tfckpt_hooks.testing._server.wire import Exchange

_FIELD = re.compile(r"(\w+)(?:/(\w+)|\(([^)]*)\))?")
_RANGE = re.compile(r"bytes=(?:(\d+)-(\d*)|-(\d+))")


def object_resource(stored: StoredObject) -> dict[str, Any]:
    seconds, microseconds = divmod(stored.generation, 1_000_000)
    created = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
    created += f".{microseconds // 1000:03d}Z"
    return {
        "kind": "storage#object",
        "bucket": stored.bucket,
        "name": stored.name,
        "generation": str(stored.generation),
        "metageneration": "1",
        "size": str(stored.size),
        "crc32c": crc.to_base64(stored.crc32c),
        "timeCreated": created,
        "updated": created,
        "storageClass": "STANDARD",
        "contentType": "application/octet-stream",
        **stored.attributes,
    }


def resource_reply(exchange: Exchange, resource: dict[str, Any]) -> Reply:
    """Replies with only the `fields` asked for: forgetting nextPageToken must hurt here too."""
    fields = exchange.query.get("fields")
    if not fields or "*" in fields:
        return json_reply(resource)
    wanted: dict[str, set[str]] = {}
    for name, child, children in _FIELD.findall(fields):
        wanted.setdefault(name, set()).update(re.findall(r"\w+", child or children))
    return json_reply({k: _select(v, wanted[k]) for k, v in resource.items() if k in wanted})


def _select(value: Any, keys: set[str]) -> Any:
    if keys and isinstance(value, list):
        return [_select(item, keys) for item in value]
    if keys and isinstance(value, dict):
        return {key: item for key, item in value.items() if key in keys}
    return value


def media_reply(exchange: Exchange, stored: StoredObject) -> Reply:
    headers = {
        "Content-Type": "application/octet-stream",
        "X-Goog-Generation": str(stored.generation),
        "X-Goog-Metageneration": "1",
        "X-Goog-Hash": f"crc32c={crc.to_base64(stored.crc32c)}",
        "X-Goog-Stored-Content-Length": str(stored.size),
        "X-Goog-Stored-Content-Encoding": "identity",
    }
    status, start, stop = 200, 0, stored.size
    asked = _RANGE.fullmatch(exchange.headers.get("range", ""))
    if asked:
        first, last, suffix = asked.groups()
        start = int(first) if first else max(0, stored.size - int(suffix))
        stop = min(int(last) + 1, stored.size) if last else stored.size
        if start >= stop:
            raise ApiError(416, "The requested range cannot be satisfied.")
        status = 206
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stored.size}"
    return Reply(status, headers, read_range(stored.blobs, start, stop), stop - start)
