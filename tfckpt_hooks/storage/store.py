"""The store interface. Its docstrings are the contract, and one test suite holds all to it."""

from __future__ import annotations

import abc
import functools
import itertools
import mmap
import time
from pathlib import Path
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, Union

from tfckpt_hooks.errors import SourceError, StoreError, TransientError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress

Chunk = Union[bytes, memoryview]

ABSENT = 0  # The generation of a name that holds no object.
NO_OBJECTS_GENERATION = 1  # A condition that never holds, for requests that must change nothing.
MAX_COMPOSE_SOURCES = 32
CHUNK_BYTES = 2**20
_READ_BYTES = 8 * 2**20
GZIPPED = (
    "is stored with Content-Encoding: gzip, which TensorFlow cannot read. Download it, and upload "
    "it again without compression (no -z or -Z)"
)


class PartlyDone(TransientError):
    """A request failed after some progress, which its next attempt keeps."""


class ObjectInfo(NamedTuple):
    name: str  # Relative to the store's root.
    size: int
    generation: int  # Changes with every write. Compare it for equality only.
    crc: int | None  # None in a listing where it would take reading the object.
    updated: float  # On the store's clock, so compare it with the store's `now()`.
    held: bool = False  # A hold or a retention policy forbids replacing or deleting it.
    gzipped: bool = False  # Its size and CRC are then not those of what a read would give.


class Page(NamedTuple):
    objects: list[ObjectInfo]
    folders: list[str]  # With their trailing slash.
    next_token: str | None


class Body(NamedTuple):
    """Bytes to write. `chunks` starts from the beginning at each call, so a write can repeat.

    A chunk is valid only until the next is taken.
    """

    size: int
    crc: int | None  # None if the writer checks the CRC of what was stored by itself.
    chunks: Callable[[], Iterator[Chunk]]
    bulk: bool = False  # Other requests go ahead of it.
    progress: Progress | None = None  # Is told as the bytes move.

    @staticmethod
    def of_bytes(data: bytes) -> Body:
        def chunks() -> Iterator[bytes]:
            return (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))

        return Body(len(data), crc.crc32c(data), chunks)

    @staticmethod
    def of_file(path: Path, start: int, end: int, checked: bool = True) -> Body:
        """Returns a range of a file. To be `checked`, the range is read once more, now."""

        def chunks() -> Iterator[Chunk]:
            if end - start <= CHUNK_BYTES:
                return read_file_range(path, start, end)
            # Mapped, since malloc would keep what dozens of upload threads free.
            buffer = memoryview(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE))
            return _read_into(buffer, path, start, end)

        return Body(end - start, crc.crc32c_of_chunks(chunks()) if checked else None, chunks)

    @staticmethod
    def joining(bodies: Sequence[Body]) -> Body:
        def chunks() -> Iterator[Chunk]:
            return itertools.chain.from_iterable(body.chunks() for body in bodies)

        return Body(sum(body.size for body in bodies), crc.crc32c_of_chunks(chunks()), chunks)


class ReadableStore(abc.ABC):
    """Objects under one root."""

    @abc.abstractmethod
    def url(self, name: str) -> str:
        """Returns where TensorFlow finds `name`."""

    @abc.abstractmethod
    def stat(self, name: str) -> ObjectInfo | None:
        """Returns the live object under `name`, with its CRC, or None."""

    @abc.abstractmethod
    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        """Returns some of the objects whose names start with `prefix`, in name order.

        Unless `recursive`, names with a further slash are summed up as folders. A page may be
        empty; only a `next_token` of None ends the listing.
        """

    @abc.abstractmethod
    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        """Returns bytes `start` to `end` of that very generation, or raises NotFound.

        As in a slice, a range that reaches past the object's end stops there.
        """

    def now(self) -> float:
        """Returns the time on the clock that stamps `updated`, to about a second.

        It sends no request. A bucket's clock is known from its first reply on, so call this after
        fetching what is to be aged. Until then, this machine's time stands in.
        """
        return time.time()

    def close(self) -> None:  # noqa: B027
        """Cuts requests in flight and frees connections."""

    def list(self, prefix: str, recursive: bool = True) -> Iterator[ObjectInfo]:
        for page in self.pages(prefix, recursive):
            yield from page.objects

    def listed(self, name: str) -> ObjectInfo | None:
        """Returns what `stat` does, but maybe without the CRC, for which a folder reads it all."""
        return next((info for info in self.list(name, False) if info.name == name), None)

    def pages(self, prefix: str, recursive: bool) -> Iterator[Page]:
        token = None
        while True:
            page = self.list_page(prefix, recursive, token)
            yield page
            token = page.next_token
            if token is None:
                return

    def read_chunks(self, info: ObjectInfo, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, min(end, info.size), _READ_BYTES):
            yield self.read(info, at, min(at + _READ_BYTES, end))

    def read_all(self, info: ObjectInfo) -> bytes:
        return b"".join(self.read_chunks(info, 0, info.size))

    def crc_of(self, info: ObjectInfo) -> int:
        """Returns the object's CRC: from metadata where the store has it, by reading where not."""
        if info.crc is not None:
            return info.crc
        return crc.crc32c_of_chunks(self.read_chunks(info, 0, info.size))


class Store(ReadableStore):
    """Reads and changes objects. Every change is atomic and conditional on a generation."""

    @abc.abstractmethod
    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        """Stores `body`, or nothing if what arrives does not match `body.crc`.

        The result has the CRC of what did arrive.
        """

    @abc.abstractmethod
    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        """Joins 1 to 32 objects, `name` itself allowed, without sending their bytes.

        Raises NotFound if a source's generation is gone. With `consume` the store may remove the
        sources in the same step, which spares them a bucket's soft-delete charges. Then, if `name`
        is the first source, a folder appends to it in place, where a kill may leave only a part.
        """

    def copy(
        self, name: str, source: ObjectInfo, if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        """Copies an object with its metadata. Unlike a compose, it takes any storage class."""
        return self.compose(name, [source], if_generation, consume)

    def copy_from(self, name: str, url: str, source: ObjectInfo, if_generation: int) -> ObjectInfo:
        """Copies that generation from another store of the same kind, without sending its bytes."""
        raise StoreError(f"{self.url(name)} cannot be copied to on a server")

    @abc.abstractmethod
    def delete(self, name: str, if_generation: int) -> None:
        """Removes that generation. A name that is already empty is no error."""

    def remove_empty_folders(self, prefix: str) -> None:
        """Removes the empty folders below `prefix`, where folders outlive their objects."""


def generation_of(info: ObjectInfo | None) -> int:
    return info.generation if info else ABSENT


def crc_of_file(path: Path, start: int, end: int) -> int:
    return crc.crc32c_of_chunks(read_file_range(path, start, end))


def delete_all(store: Store, pool: ThreadPool, objects: Iterable[ObjectInfo]) -> None:
    pool.run_all(functools.partial(store.delete, info.name, info.generation) for info in objects)


def read_file_range(path: Path, start: int, end: int) -> Iterator[bytes]:
    buffer = memoryview(bytearray(min(CHUNK_BYTES, end - start)))
    return map(bytes, _read_into(buffer, path, start, end))


def _read_into(buffer: memoryview, path: Path, start: int, end: int) -> Iterator[memoryview]:
    # Not left as an OSError, which a store would take for its own and retry for hours.
    try:
        with open(path, "rb") as file:
            file.seek(start)
            for at in range(start, end, CHUNK_BYTES):
                chunk = buffer[: end - at]
                if file.readinto(chunk) < len(chunk):
                    raise SourceError(f"{path} has been cut short since it was written.")
                yield chunk
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
