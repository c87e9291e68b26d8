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
from tfckpt_hooks.storage.gcs_session import Reply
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

_API = "/storage/v1"
_FIELDS = (
    "name,size,generation,crc32c,updated,contentEncoding,"
    "temporaryHold,eventBasedHold,retentionExpirationTime"
)
_CONTENT_TYPE = "application/octet-stream"


class GcsStore(Store):
    """Gets, lists, copies and deletes through google-cloud-storage, and words the rest itself.

    The library buffers bodies, which defeats pacing and the watch for stalls. Its compose takes no
    precondition in 1.29, and cannot consume sources in 3.9, the last for Python 3.8. It has no
    calls for folders.
    """

    def __init__(self, bucket: str, prefix: str, client: GcsClient) -> None:
        self._bucket = client.bucket(bucket)
        self._prefix = prefix
        self._client, self._session = client, client.session
        self._may_have_folders = True
        self._rewrite_tokens: dict[object, str] = {}  # Of copies that were cut short.

    def url(self, name: str) -> str:
        return f"gs://{self._bucket.name}/{self._prefix}{name}"

    def now(self) -> float:
        return self._session.now()

    def stat(self, name: str) -> ObjectInfo | None:
        with contextlib.suppress(NotFound), self._session.attempt("read", self.url(name)):
            return self._info(self._bucket.get_blob(self._prefix + name)._properties)
        return None

    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        listing = self._client.list_blobs(
            self._bucket,
            prefix=self._prefix + prefix,
            delimiter=None if recursive else "/",
            page_token=token,
            fields=f"items({_FIELDS}),prefixes,nextPageToken",
        )
        with self._session.attempt("list", self.url(prefix)):
            page = next(listing.pages).raw_page  # Making a Blob of each item is slow.
        return Page(
            [self._info(item) for item in page.get("items", ())],
            [folder[len(self._prefix) :] for folder in page.get("prefixes", ())],
            page.get("nextPageToken") or None,
        )

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        if info.gzipped:
            raise StoreError(f"{self.url(info.name)} {GZIPPED}")
        end = min(end, info.size)
        if start >= end:
            return b""
        data = self._request(
            "read",
            info.name,
            "GET",
            self._path(info.name),
            params={"alt": "media", "generation": info.generation},
            headers={"Range": f"bytes={start}-{end - 1}"},
            watch=Watch(self._session.stall_timeout * (1 + (end - start) // CHUNK_BYTES)),
            is_media=True,
        ).content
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
        watch = Watch(self._session.stall_timeout)
        upload = _Multipart(metadata, body, watch)
        query = {"uploadType": "multipart", "ifGenerationMatch": if_generation, "fields": _FIELDS}
        path, headers = f"/upload{_API}{self._bucket.path}/o", {"Content-Type": upload.content_type}
        reply = self._request(
            "write", name, "POST", path, params=query, data=upload, headers=headers, watch=watch
        )
        return self._info(reply.json())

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
        return self._info(
            self._request("write", name, "POST", path, params=query, json=request).json()
        )

    def copy(
        self, name: str, source: ObjectInfo, if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        return self.copy_from(name, self.url(source.name), source, if_generation)

    def copy_from(self, name: str, url: str, source: ObjectInfo, if_generation: int) -> ObjectInfo:
        bucket, _, original = url[len("gs://") :].partition("/")
        copy, key = self._bucket.blob(self._prefix + name), (name, url, source, if_generation)
        token = first_token = self._rewrite_tokens.pop(key, None)
        while True:
            try:
                with self._session.attempt("write", self.url(name)):
                    token, _, _ = copy.rewrite(
                        self._client.bucket(bucket).blob(original),
                        token,
                        if_generation_match=if_generation,
                        if_source_generation_match=source.generation,
                    )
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
            if not token:
                return self._info(copy._properties)

    def remove_empty_folders(self, prefix: str) -> None:
        """Removes a hierarchical bucket's. Any other bucket refuses to list folders."""
        if not self._may_have_folders:
            return
        path, query = f"{_API}{self._bucket.path}/folders", {"prefix": self._prefix + prefix}
        try:
            reply = self._request("list", prefix, "GET", path, params=query).json()
        except StoreError as error:
            self._may_have_folders = error.status not in (400, 403, 404, 405, 409, 501)
            return
        folders = {item.get("name", "") for item in reply.get("items", ())}
        for folder in sorted(folders - {"", self._prefix + prefix}, reverse=True):
            with contextlib.suppress(StoreError):  # It is not empty.
                self._request("delete", prefix, "DELETE", f"{path}/{quote(folder, safe='')}")

    def delete(self, name: str, if_generation: int) -> None:
        # A versioned bucket keeps for good what is not deleted by its generation.
        generation = if_generation if name.startswith((names.PARTS, names.TEMP)) else None
        with contextlib.suppress(NotFound), self._session.attempt("delete", self.url(name)):
            self._bucket.delete_blob(
                self._prefix + name, generation=generation, if_generation_match=if_generation
            )

    def close(self) -> None:
        self._session.close()

    def _request(self, action: str, name: str, method: str, path: str, **options: Any) -> Reply:
        with self._session.attempt(action, self.url(name)):
            return self._session.request(method, self._client.endpoint + path, **options)

    def _path(self, name: str) -> str:
        return f"{_API}{self._bucket.blob(self._prefix + name).path}"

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
