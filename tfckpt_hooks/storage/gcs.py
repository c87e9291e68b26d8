"""A store in a Cloud Storage bucket."""

from __future__ import annotations

import contextlib
import datetime
import json
import uuid
from typing import Any, Iterator, Sequence
from urllib.parse import quote

from tfckpt_hooks.errors import NotFound, StoreError, TransientError
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.storage.store import (
    CHUNK_BYTES,
    GZIPPED,
    Body,
    Chunk,
    ObjectInfo,
    Page,
    PartlyDone,
    Store,
)
from tfckpt_hooks.storage.watchdog import Watch

_FIELDS = (
    "name,size,generation,crc32c,updated,contentEncoding,"
    "temporaryHold,eventBasedHold,retentionExpirationTime"
)
_CONTENT_TYPE = "application/octet-stream"


class GcsStore(Store):
    def __init__(self, bucket: str, prefix: str, client: GcsClient) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._client = client
        self._may_have_folders = True
        self._rewrite_tokens: dict[tuple[str, int, int], str] = {}  # Of copies that were cut short.

    def url(self, name: str) -> str:
        return f"gs://{self._bucket}/{self._prefix}{name}"

    def now(self) -> float:
        return self._client.now()

    def stat(self, name: str) -> ObjectInfo | None:
        try:
            reply = self._request("read", name, "GET", self._path(name), {"fields": _FIELDS})
        except NotFound:
            return None
        return self._info(reply)

    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        query = {
            "prefix": self._prefix + prefix,
            "fields": f"items({_FIELDS}),prefixes,nextPageToken",
            **({} if recursive else {"delimiter": "/"}),
            **({"pageToken": token} if token else {}),
        }
        reply = self._request("list", prefix, "GET", f"/b/{self._bucket}/o", query)
        return Page(
            [self._info(item) for item in reply.get("items") or ()],
            [folder[len(self._prefix) :] for folder in reply.get("prefixes") or ()],
            reply.get("nextPageToken") or None,
        )

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        if info.gzipped:
            raise StoreError(f"{self.url(info.name)} {GZIPPED}")
        end = min(end, info.size)
        if start >= end:
            return b""
        data: bytes = self._request(
            "read",
            info.name,
            "GET",
            self._path(info.name),
            {"alt": "media", "generation": info.generation},
            watch=Watch(self._client.stall_timeout * (1 + (end - start) // CHUNK_BYTES)),
            headers={"Range": f"bytes={start}-{end - 1}"},
            expect_json=False,
        )
        whole = len(data) == info.size and info.crc is not None
        if len(data) != end - start or (whole and crc.crc32c(data) != info.crc):
            raise TransientError(f"cannot read {self.url(info.name)}: it arrived damaged")
        return data

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        metadata = {"name": self._prefix + name}
        if body.crc is not None:  # It goes ahead of the bytes, so damaged ones never go live.
            metadata["crc32c"] = crc.to_base64(body.crc)
        if name == names.STATE or name.startswith(names.OURS):
            metadata["cacheControl"] = "no-store"  # A public bucket caches for an hour.
        watch = Watch(self._client.stall_timeout)
        upload = _Multipart(metadata, body, watch)
        reply = self._request(
            "write",
            name,
            "POST",
            f"/b/{self._bucket}/o",
            {"uploadType": "multipart", "ifGenerationMatch": if_generation, "fields": _FIELDS},
            watch=watch,
            upload=True,
            data=upload,
            headers={"Content-Type": upload.content_type},
        )
        return self._info(reply)

    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        request = {
            "destination": {"contentType": _CONTENT_TYPE},
            "sourceObjects": [
                {"name": self._prefix + source.name, "generation": str(source.generation)}
                for source in sources
            ],
            **({"deleteSourceObjects": True} if consume else {}),
        }
        query = {"ifGenerationMatch": if_generation, "fields": _FIELDS}
        path = self._path(name) + "/compose"
        return self._info(self._request("write", name, "POST", path, query, json=request))

    def copy(
        self, name: str, source: ObjectInfo, if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        return self.copy_from(name, self.url(source.name), source, if_generation)

    def copy_from(self, name: str, url: str, source: ObjectInfo, if_generation: int) -> ObjectInfo:
        bucket, _, original = url[len("gs://") :].partition("/")
        path = f"/b/{bucket}/o/{quote(original, safe='')}/rewriteTo{self._path(name)}"
        query: dict[str, object] = {
            "ifGenerationMatch": if_generation,
            "ifSourceGenerationMatch": source.generation,
        }
        key = (path, source.generation, if_generation)
        token = first_token = self._rewrite_tokens.pop(key, None)
        while True:
            try:
                resumed = {**query, "rewriteToken": token} if token else query
                reply = self._request("write", name, "POST", path, resumed)
            except TransientError as error:
                if token:
                    self._rewrite_tokens[key] = token
                if token == first_token:
                    raise
                raise PartlyDone(str(error), error.status, error.retry_after) from None
            except StoreError as error:
                if first_token and token == first_token and error.status in (400, 410):
                    raise TransientError(f"{error}; the copy starts again") from None  # Expired.
                raise
            token = reply.get("rewriteToken")
            if not token or reply.get("done"):
                return self._info(reply.get("resource") or {})

    def remove_empty_folders(self, prefix: str) -> None:
        """Only a hierarchical bucket has them. Any other refuses to list them, which tells."""
        if not self._may_have_folders:
            return
        path = f"/b/{self._bucket}/folders"
        try:
            reply = self._request("list", prefix, "GET", path, {"prefix": self._prefix + prefix})
        except StoreError as error:
            self._may_have_folders = error.status not in (400, 403, 404, 405, 409, 501)
            return
        folders = {item.get("name", "") for item in reply.get("items") or ()}
        for folder in sorted(folders - {"", self._prefix + prefix}, reverse=True):
            with contextlib.suppress(StoreError):  # It is not empty.
                own_path = f"{path}/{quote(folder, safe='')}"
                self._request("delete", prefix, "DELETE", own_path, {}, expect_json=False)

    def delete(self, name: str, if_generation: int) -> None:
        query = {"ifGenerationMatch": if_generation}
        if name.startswith((names.PARTS, names.TEMP)):
            query["generation"] = if_generation  # Or a versioned bucket would keep it for good.
        try:
            self._request("delete", name, "DELETE", self._path(name), query, expect_json=False)
        except NotFound:
            return

    def close(self) -> None:
        self._client.close()

    def _request(self, action: str, name: str, *arguments: Any, **options: Any) -> Any:
        reply = self._client.request(action, self.url(name), *arguments, **options)
        if options.get("expect_json", True) and not isinstance(reply, dict):
            raise TransientError(f"cannot {action} {self.url(name)}: the reply was empty")
        return reply

    def _path(self, name: str) -> str:
        return f"/b/{self._bucket}/o/{quote(self._prefix + name, safe='')}"

    def _info(self, resource: dict[str, Any]) -> ObjectInfo:
        try:
            return ObjectInfo(
                name=resource["name"][len(self._prefix) :],
                size=int(resource.get("size") or 0),
                generation=int(resource["generation"]),
                crc=crc.from_base64(resource["crc32c"]) if resource.get("crc32c") else None,
                updated=_seconds(resource.get("updated")) or self.now(),
                held=bool(resource.get("temporaryHold") or resource.get("eventBasedHold"))
                or _seconds(resource.get("retentionExpirationTime")) > self.now(),
                gzipped=resource.get("contentEncoding") == "gzip",
            )
        except (KeyError, TypeError, ValueError) as error:
            raise TransientError(f"a reply about {self.url('')} is garbled: {error!r}") from None


def _seconds(timestamp: str | None) -> float:
    if not timestamp:
        return 0.0
    return datetime.datetime.fromisoformat(timestamp[:19] + "+00:00").timestamp()


class _Multipart:
    """A request body that streams, yet has a length, so that it is not sent chunked."""

    def __init__(self, metadata: dict[str, str], body: Body, watch: Watch) -> None:
        boundary = uuid.uuid4().hex
        self.content_type = f"multipart/related; boundary={boundary}"
        self._head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps(metadata)}\r\n--{boundary}\r\nContent-Type: {_CONTENT_TYPE}\r\n\r\n"
        ).encode()
        self._tail = f"\r\n--{boundary}--".encode()
        self._body = body
        self._watch = watch

    def __len__(self) -> int:
        return len(self._head) + self._body.size + len(self._tail)

    def __iter__(self) -> Iterator[Chunk]:
        yield self._head
        yield from self._watch.feed(self._body.chunks())
        yield self._tail
