"""Immutable files of bytes. An object is a sequence of them, so compose and copy move no data."""

from __future__ import annotations

import contextlib
import os
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from tfckpt_hooks.formats import crc

CHUNK_SIZE = 1 << 20


@dataclass(frozen=True, eq=False)
class Blob:
    path: str
    size: int
    crc32c: int


class BlobFolder:
    """Makes blobs. A blob's file goes with the last object, upload or read that refers to it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = str(folder)
        self._live: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._closed = False

    def write(self, chunks: Iterable[bytes]) -> Blob:
        name = uuid.uuid4().hex
        size = checksum = 0
        try:
            with open(os.path.join(self._folder, name), "wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    size += len(chunk)
                    checksum = crc.crc32c(chunk, checksum)
        except BaseException:
            self._remove(name)
            raise
        return self.adopt(name, size, checksum)

    def adopt(self, name: str, size: int, checksum: int) -> Blob:
        """Returns the one blob for a file that is in the folder."""
        blob = self._live.get(name)
        if blob is None:
            blob = self._live[name] = Blob(os.path.join(self._folder, name), size, checksum)
            weakref.finalize(blob, self._remove, name).atexit = False
        return blob

    def remove_orphans(self) -> None:
        for name in set(os.listdir(self._folder)).difference(self._live):
            self._remove(name)

    def close(self) -> None:
        """Keeps the files from now on, whatever becomes of the blobs in memory."""
        self._closed = True

    def _remove(self, name: str) -> None:
        if not self._closed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, name))


def total_size(blobs: Sequence[Blob]) -> int:
    return sum(blob.size for blob in blobs)


def total_crc32c(blobs: Sequence[Blob]) -> int:
    return crc.concatenate((blob.crc32c, blob.size) for blob in blobs)


def read_range(blobs: Sequence[Blob], start: int, stop: int) -> Iterator[bytes]:
    for blob in blobs:
        first, end = max(start, 0), min(stop, blob.size)
        if first < end:
            with open(blob.path, "rb") as file:
                file.seek(first)
                for offset in range(first, end, CHUNK_SIZE):
                    yield file.read(min(CHUNK_SIZE, end - offset))
        start -= blob.size
        stop -= blob.size
