"""A bucket in memory, and the wire that a job reaches it through."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from tfckpt_hooks.errors import NotFound, PreconditionFailed, StoreError, TransientError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.storage.store import ABSENT, MAX_COMPOSE_SOURCES, ObjectInfo, Page, Store
from tfckpt_hooks.storage.wrapper import StoreWrapper

ROOT = "gs://bucket/run1/"


class MemoryStore(Store):
    """`on_change(name, old, new)` hears of what requests change, not of `put` and `remove`."""

    def __init__(self, now=lambda: 0.0, page_size=1000, consumes=True):
        self.data = {}
        self.infos = {}
        self.page_size = page_size
        self.consumes = consumes
        self.on_change = lambda name, old, new: None
        self._now = now
        self._generation = 1000

    def put(self, name, data):
        self._generation += 1
        self.data[name] = data
        info = ObjectInfo(name, len(data), self._generation, crc.crc32c(data), self._now())
        self.infos[name] = info
        return info

    def remove(self, name):
        del self.infos[name]
        return self.data.pop(name)

    def names(self, prefix=""):
        return sorted(name for name in self.data if name.startswith(prefix))

    def url(self, name):
        return ROOT + name

    def now(self):
        return self._now()

    def stat(self, name):
        return self.infos.get(name)

    def list_page(self, prefix, recursive, token):
        entries = set()
        for name in self.names(prefix):
            slash = -1 if recursive else name.find("/", len(prefix))
            entries.add((name, False) if slash < 0 else (name[: slash + 1], True))
        rest = sorted(entry for entry in entries if token is None or entry[0] > token)
        page = rest[: self.page_size]
        return Page(
            [self.infos[name] for name, is_folder in page if not is_folder],
            [name for name, is_folder in page if is_folder],
            page[-1][0] if len(rest) > len(page) else None,
        )

    def read(self, info, start, end):
        if self._generation_of(info.name) != info.generation:
            raise NotFound(f"{self.url(info.name)} is gone", 404)
        return self.data[info.name][start:end]

    def write(self, name, body, if_generation):
        data = b"".join(map(bytes, body.chunks()))
        if len(data) != body.size or body.crc not in (None, crc.crc32c(data)):
            raise TransientError(f"{self.url(name)} arrived damaged", 400)
        self._require(name, if_generation)
        return self._replace(name, data)

    def compose(self, name, sources, if_generation, consume=False):
        if not 1 <= len(sources) <= MAX_COMPOSE_SOURCES:
            raise StoreError(f"cannot compose {len(sources)} objects", 400)
        self._require(name, if_generation)
        info = self._replace(name, b"".join(self.read(s, 0, s.size) for s in sources))
        for source in sources if consume and self.consumes else ():
            if source.name != name and source.name in self.data:
                self.on_change(source.name, self.remove(source.name), None)
        return info

    def delete(self, name, if_generation):
        if name in self.data:
            self._require(name, if_generation)
            self.on_change(name, self.remove(name), None)

    def _replace(self, name, data):
        old = self.data.get(name)
        info = self.put(name, data)
        self.on_change(name, old, data)
        return info

    def _generation_of(self, name):
        return self.infos[name].generation if name in self.infos else ABSENT

    def _require(self, name, generation):
        if self._generation_of(name) != generation:
            raise PreconditionFailed(f"{self.url(name)} has changed", 412)


class Operation(NamedTuple):
    """A request or a disk change that has not happened yet. `apply` makes it happen."""

    kind: str
    name: str
    apply: Callable[[], Any]
    if_generation: int | None = None  # None unless it changes the bucket.

    @property
    def on_disk(self):
        return self.kind.startswith("disk")

    def __str__(self):
        return f"{self.kind} {self.name}"


class Wire(Store):
    """Hands each request to `gate`, which may apply it, fail it, or keep it for later."""

    def __init__(self, store, gate):
        self._store = store
        self._gate = gate

    def url(self, name):
        return self._store.url(name)

    def now(self):
        return self._store.now()

    def stat(self, name):
        return self._send("stat", name, None, self._store.stat, name)

    def list_page(self, prefix, recursive, token):
        return self._send("list", prefix, None, self._store.list_page, prefix, recursive, token)

    def read(self, info, start, end):
        return self._send("read", info.name, None, self._store.read, info, start, end)

    def write(self, name, body, if_generation):
        chunks = list(map(bytes, body.chunks()))  # A late request outlives its file.
        sent = body._replace(chunks=lambda: iter(chunks))
        return self._send(
            "write", name, if_generation, self._store.write, name, sent, if_generation
        )

    def compose(self, name, sources, if_generation, consume=False):
        arguments = (name, sources, if_generation, consume)
        return self._send("compose", name, if_generation, self._store.compose, *arguments)

    def delete(self, name, if_generation):
        return self._send("delete", name, if_generation, self._store.delete, name, if_generation)

    def _send(self, kind, name, if_generation, method, *arguments):
        return self._gate(Operation(kind, name, lambda: method(*arguments), if_generation))


class Garbling(StoreWrapper):
    """Flips a bit on the way, in each write that `hits` says so of."""

    def __init__(self, store, hits):
        super().__init__(store)
        self._hits = hits

    def write(self, name, body, if_generation):
        data = b"".join(map(bytes, body.chunks()))
        if data and self._hits(name):
            data = bytes([data[0] ^ 1]) + data[1:]
        return super().write(name, body._replace(chunks=lambda: iter([data])), if_generation)

    def _around(self, request, changes=None):
        return request()
