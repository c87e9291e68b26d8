"""Brings ranges of stored objects into local files, in parallel pieces.

A journal notes each piece's CRC. A later run keeps the pieces whose bytes on disk still have it, so
neither a kill nor a power cut makes it start over or trust what was not written.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import shutil
from pathlib import Path
from typing import Iterable, Sequence

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.disk import Disk, sync_path
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.storage.store import ReadableStore
from tfckpt_hooks.transfer.scan import ByteRange, Piece, Scanner

JOURNAL = ".journal"
REMEDY = "Choose another checkpoint with --step"
_JOURNAL_LINE = 64


class Journal:
    """Notes what has been written, and knows what earlier runs noted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()
        with open(path, "rb") as lines:
            self.earlier = set(iter(functools.partial(lines.read, _JOURNAL_LINE), b""))

    def __contains__(self, entry: str) -> bool:
        return _line(entry) in self.earlier

    def add(self, entries: Iterable[str]) -> None:
        with open(self._path, "ab", buffering=0) as lines:
            lines.write(b"".join(map(_line, entries)))


class Downloader:
    def __init__(self, store: ReadableStore, pool: ThreadPool, progress: Progress) -> None:
        self._scanner = functools.partial(Scanner, store, pool, progress, _write)

    def fetch(self, ranges: Sequence[ByteRange], journal: Path) -> None:
        """Downloads, checks and syncs ranges. The caller owns the files, and removes `journal`."""
        paths = {byte_range.path for byte_range in ranges}
        for path in (journal, *paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        noted = Journal(journal)

        def recall(piece: Piece) -> int | None:
            checksum = _crc_on_disk(piece) if noted.earlier else 0
            return checksum if _entry(piece, checksum) in noted else None

        def note(checksums: dict[Piece, int]) -> None:
            noted.add(itertools.starmap(_entry, checksums.items()))

        self._scanner(recall=recall, note=note).scan(ranges, REMEDY)
        for path in paths:
            sync_path(path)


def _write(arrived: list[tuple[Piece, memoryview]]) -> None:
    for path, pieces in itertools.groupby(arrived, lambda item: item[0].byte_range.path):
        with open(path, "rb+") as file:
            for offset, run in (run for piece, data in pieces for run in piece.cut(data)):
                file.seek(offset)
                file.write(run)


def _crc_on_disk(piece: Piece) -> int:
    with open(piece.byte_range.path, "rb") as file:
        return crc.crc32c_of_chunks(os.pread(file.fileno(), n, at) for at, n in piece.runs())


def _entry(piece: Piece, checksum: int) -> str:
    return repr((piece.byte_range.path.name, piece.byte_range.source.name, piece.start, checksum))


def _line(entry: str) -> bytes:
    return hashlib.sha256(entry.encode()).hexdigest().encode()


def require_room(folder: Path, size: int, begun: Iterable[Path]) -> None:
    """Refuses unless `size` bytes fit, counting what the `begun` files take already."""
    needed = size - sum(path.stat().st_blocks * 512 for path in begun if path.is_file())
    free, _ = Disk().space(folder)
    if needed > free:
        raise CheckpointError(
            f"This needs {format_size(needed)}, and the disk of {folder} has {format_size(free)} "
            "free. Free some space, or choose another folder."
        )


def remove_abandoned(folders: Iterable[Path]) -> None:
    """Removes dead processes' downloads. A living one locks its folder before it has a journal."""
    for folder in folders:
        with contextlib.suppress(OSError):
            if (folder / JOURNAL).exists() and not FileLock(folder).is_held():
                shutil.rmtree(folder)
