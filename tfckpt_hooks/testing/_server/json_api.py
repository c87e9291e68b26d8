"""The JSON API, uploads aside."""

from __future__ import annotations

import base64
import re
import zlib
from typing import Any
from urllib.parse import unquote

from tfckpt_hooks.testing._server.calls import (
    Call,
    attributes_of,
    json_object,
    optional_int,
    target_of,
)
from tfckpt_hooks.testing._server.replies import ApiError, Reply, json_reply
from tfckpt_hooks.testing._server.resources import media_reply, object_resource, resource_reply
from tfckpt_hooks.testing._server.store import Store, Target
from tfckpt_hooks.testing._server.wire import Exchange

_PATH = re.compile(r"(?:/download)?/storage/v1/b(?:/(.*))?")
_MAX_COMPOSE_SOURCES = 32
_REWRITE_CALLS = 5
_LEAST_REWRITE_BYTES = 2**20


class JsonApi:
    def __init__(self, store: Store, page_size: int) -> None:
        self._store = store
        self._page_size = page_size

    def route(self, exchange: Exchange) -> Call | None:
        match = _PATH.fullmatch(exchange.path)
        if not match:
            return None
        words = [unquote(word, errors="strict") for word in (match[1] or "").split("/")]
        bucket, prefix = words[0], exchange.query.get("prefix", "")
        # The path's shape, with a star for each name: "*/o/*/compose".
        shape = "/".join(word if index % 2 else "*" for index, word in enumerate(words[:4]))
        request = f"{exchange.method} {shape}"

        if request == "POST *" and not bucket:
            bucket = str(json_object(exchange.document()).get("name", ""))
            return Call("bucket", bucket, "", lambda: self._create_bucket(exchange, bucket))
        if request == "GET *" and bucket:
            return Call("bucket", bucket, "", lambda: self._get_bucket(exchange, bucket))
        if request == "GET */o":
            return Call("list", bucket, prefix, lambda: self._list(exchange, bucket, prefix))
        if request == "GET */folders":
            return Call("list", bucket, prefix, lambda: self._list_folders(bucket, prefix))
        if request == "DELETE */folders/*":
            return Call("delete", bucket, words[2], lambda: self._delete_folder(bucket, words[2]))
        if len(words) > 2:
            return self._route_object(exchange, request, words)
        raise _unsupported(exchange)

    def _route_object(self, exchange: Exchange, request: str, words: list[str]) -> Call:
        bucket, name = words[0], words[2]
        target = target_of(exchange, bucket, name)
        if request == "GET */o/*" and exchange.query.get("alt") == "media":
            return Call("read", bucket, name, lambda: self._read(exchange, target))
        if request == "GET */o/*":
            return Call("stat", bucket, name, lambda: self._stat(exchange, target))
        if request == "DELETE */o/*":
            return Call("delete", bucket, name, lambda: self._delete(target))
        if request == "POST */o/*/compose":
            return Call("compose", bucket, name, lambda: self._compose(exchange, target))
        if request in ("POST */o/*/rewriteTo", "POST */o/*/copyTo") and len(words) == 8:
            source = Target(
                bucket,
                name,
                optional_int(exchange.query.get("sourceGeneration")),
                optional_int(exchange.query.get("ifSourceGenerationMatch")),
            )
            copy = target_of(exchange, words[5], words[7])
            perform = self._rewrite if words[3] == "rewriteTo" else self._copy
            return Call(
                "copy", copy.bucket, copy.name, lambda: json_reply(perform(exchange, source, copy))
            )
        raise _unsupported(exchange)

    def _create_bucket(self, exchange: Exchange, bucket: str) -> Reply:
        if not self._store.create_bucket(bucket):
            raise ApiError(409, "The requested bucket name is not available.")
        return self._get_bucket(exchange, bucket)

    def _get_bucket(self, exchange: Exchange, bucket: str) -> Reply:
        self._store.require_bucket(bucket)
        resource = {"kind": "storage#bucket", "id": bucket, "name": bucket, "location": "US"}
        return resource_reply(exchange, resource)

    def _stat(self, exchange: Exchange, target: Target) -> Reply:
        return resource_reply(exchange, object_resource(self._store.get(target)))

    def _read(self, exchange: Exchange, target: Target) -> Reply:
        return media_reply(exchange, self._store.read(target))

    def _delete(self, target: Target) -> Reply:
        self._store.delete(target)
        return Reply(204)

    def _list_folders(self, bucket: str, prefix: str) -> Reply:
        with self._store.lock:
            found = self._store.features.folders(bucket, prefix)
        return json_reply({"kind": "storage#folders", "items": [{"name": name} for name in found]})

    def _delete_folder(self, bucket: str, name: str) -> Reply:
        with self._store.lock:
            has_objects = bool(self._store.entries(bucket, name, limit=1))
            self._store.features.remove_folder(bucket, name, has_objects)
        return Reply(204)

    def _list(self, exchange: Exchange, bucket: str, prefix: str) -> Reply:
        query = exchange.query
        limit = min(int(query.get("maxResults", self._page_size)), self._page_size)
        if limit < 1:
            raise ApiError(400, "maxResults must be positive.")
        resume_at = base64.b16decode(query.get("pageToken", "")).decode()
        start = max(resume_at, query.get("startOffset", ""))
        entries = self._store.entries(bucket, prefix, query.get("delimiter", ""), start, limit + 1)
        if query.get("endOffset"):
            entries = [entry for entry in entries if entry[0] < query["endOffset"]]
        # Only a missing token ends a listing. Cut one page in four short, repeatably, to catch
        # clients that stop at the first page that is not full.
        if entries and zlib.crc32(entries[0][0].encode()) % 4 == 0:
            limit = (min(limit, len(entries)) + 1) // 2
        page = entries[:limit]
        listing = {
            "kind": "storage#objects",
            "items": [object_resource(stored) for _, stored in page if stored],
            "prefixes": [name for name, stored in page if not stored],
        }
        if len(entries) > limit:
            listing["nextPageToken"] = base64.b16encode(entries[limit][0].encode()).decode()
        return resource_reply(exchange, {key: value for key, value in listing.items() if value})

    def _compose(self, exchange: Exchange, target: Target) -> Reply:
        request = json_object(exchange.document())
        try:
            sources = [_source(target.bucket, entry) for entry in request["sourceObjects"]]
            attributes = attributes_of(request.get("destination") or {})
        except (AttributeError, KeyError, TypeError):
            raise ApiError(400, "A compose request needs a list of named sourceObjects.") from None
        if not 1 <= len(sources) <= _MAX_COMPOSE_SOURCES:
            raise ApiError(
                400,
                f"The number of source components provided ({len(sources)}) must be from 1 to "
                f"{_MAX_COMPOSE_SOURCES}.",
            )
        with self._store.lock:
            parts = [self._store.get(source) for source in sources]
            components = sum(part.attributes.get("componentCount", 1) for part in parts)
            blobs = [blob for part in parts for blob in part.blobs]
            if any(map(self._store.features.is_cold, parts)):
                raise ApiError(
                    400, "Compose needs all sources to be in the Standard storage class."
                )
            attributes["componentCount"] = components
            consumed = parts if request.get("deleteSourceObjects") else []
            stored = self._store.put_consuming(target, blobs, attributes, consumed)
        return resource_reply(exchange, object_resource(stored))

    def _copy(self, exchange: Exchange, source: Target, target: Target) -> dict[str, Any]:
        overrides = attributes_of(json_object(exchange.document()))
        with self._store.lock:
            original = self._store.get(source)
            kept = {k: v for k, v in original.attributes.items() if not k.endswith("Hold")}
            stored = self._store.put(target, original.blobs, {**kept, **overrides})
        return object_resource(stored)

    def _rewrite(self, exchange: Exchange, source: Target, target: Target) -> dict[str, Any]:
        """Copies in steps. A token holds the source's generation and the bytes done so far."""
        original = self._store.get(source)
        token = exchange.query.get("rewriteToken", f"{original.generation}-0")
        generation, done = map(int, token.split("-"))
        if generation != original.generation:
            raise ApiError(410, "The rewrite token is no longer valid.")
        calls = 1 if source.bucket == target.bucket else _REWRITE_CALLS
        done = min(done + max(_LEAST_REWRITE_BYTES, original.size // calls + 1), original.size)
        progress = {"totalBytesRewritten": str(done), "objectSize": str(original.size)}
        if done < original.size:
            return {**progress, "done": False, "rewriteToken": f"{generation}-{done}"}
        return {**progress, "done": True, "resource": self._copy(exchange, source, target)}


def _source(bucket: str, entry: dict[str, Any]) -> Target:
    match = (entry.get("objectPreconditions") or {}).get("ifGenerationMatch")
    generation = entry.get("generation")
    return Target(bucket, str(entry["name"]), optional_int(generation), optional_int(match))


def _unsupported(exchange: Exchange) -> ApiError:
    return ApiError(405, f"The emulator does not support {exchange.method} {exchange.path}")
