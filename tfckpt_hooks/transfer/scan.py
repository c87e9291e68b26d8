"""Reads ranges of stored objects in parallel, checks them, and hands their bytes on."""

from __future__ import annotations

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, NotFound
from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.batches import BATCH_BYTES, in_batches
from tfckpt_hooks.formats.rereading import Evidence, Unsteady, read_until_agreed
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.store import ObjectInfo, ReadableStore


class ByteRange(NamedTuple):
    """A range of a stored object that has one checksum: a file, or a tensor."""

    label: str
    source: ObjectInfo
    start: int
    size: int
    crc: int
    path: Path = Path()
    offset: int = 0  # Where in `path` its bytes go.
    number: int = 0  # Tells the receiver of its pieces which tensor they are of.
    # Gives the (offset, length) runs for (at, length), where the bytes do not stay in one piece.
    scatter: Callable[[int, int], Iterable[tuple[int, int]]] | None = None

    def pieces(self, size: int) -> list[Piece]:
        return [Piece(self, at, min(size, self.size - at)) for at in range(0, self.size, size)]


class Piece(NamedTuple):
    """As much of a range as one request brings."""

    byte_range: ByteRange
    at: int
    length: int

    @property
    def start(self) -> int:
        return self.byte_range.start + self.at

    @property
    def end(self) -> int:
        return self.start + self.length

    def runs(self) -> Iterator[tuple[int, int]]:
        """Yields where its bytes belong in the range's `path`, as (offset, length)."""
        scatter, whole = self.byte_range.scatter, (self.at, self.length)
        for offset, count in scatter(*whole) if scatter else [whole]:
            yield self.byte_range.offset + offset, count

    def cut(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Yields the offset and the bytes of each of those runs."""
        for offset, count in self.runs():
            yield offset, data[:count]
            data = data[count:]


@dataclasses.dataclass(eq=False)
class Scanner:
    """Hands `deliver` the pieces of each request, and again those of a range that fails its CRC.

    `nearby(source, start, end)` may have the bytes on this machine. `recall(piece)` gives the CRC
    of a piece that an earlier run has delivered, and `note` hears those of the ones delivered now.
    """

    store: ReadableStore
    pool: ThreadPool
    progress: Progress
    deliver: Callable[[list[tuple[Piece, memoryview]]], None]
    nearby: Callable[[ObjectInfo, int, int], bytes | None] = lambda source, start, end: None
    recall: Callable[[Piece], int | None] = lambda piece: None
    note: Callable[[dict[Piece, int]], None] = lambda checksums: None
    request_bytes: int = BATCH_BYTES  # Or a power of two below it, to save memory.

    def scan(self, ranges: Sequence[ByteRange], remedy: str) -> None:
        """Delivers every range, and reads those again that fail their checksums."""
        wanted, is_first = list(ranges), True

        def attempt(evidence: Evidence) -> None:
            nonlocal wanted, is_first
            found = self._read_all(wanted, is_first)
            split = (one.pieces(self.request_bytes) for one in wanted)
            got = [crc.concatenate((found[p], p.length) for p in pieces) for pieces in split]
            unsound = [(one, checksum) for one, checksum in zip(wanted, got) if checksum != one.crc]
            wanted, is_first = [one for one, _ in unsound], False
            if unsound:
                raise FormatError(evidence.note(unsound[0]))

        try:
            read_until_agreed(attempt)
        except Unsteady:
            label = wanted[0].label
            raise CheckpointError(
                f"{label} reads differently each time. Check the network."
            ) from None
        except FormatError:
            where = f"{wanted[0].label} in {self.store.url(wanted[0].source.name)}"
            raise CheckpointError(f"{where} is damaged: it fails its checksum. {remedy}.") from None

    def _read_all(self, wanted: list[ByteRange], is_first: bool) -> dict[Piece, int]:
        pieces = (piece for byte_range in wanted for piece in byte_range.pieces(self.request_bytes))
        batches = _batches(pieces, self.request_bytes)
        tasks = (functools.partial(self._read, batch, is_first) for *_, batch in batches)
        return {piece: c for found in self.pool.run_all(tasks) for piece, c in found.items()}

    def _read(self, batch: list[Piece], is_first: bool) -> dict[Piece, int]:
        recalled = ((piece, self.recall(piece)) for piece in batch if is_first)
        checksums = {piece: checksum for piece, checksum in recalled if checksum is not None}
        for source, start, end, pieces in _batches(p for p in batch if p not in checksums):
            nearby = self.nearby(source, start, end) if is_first else None
            data = memoryview(nearby or read_range(self.store, source, start, end))
            arrived = [(piece, data[piece.start - start : piece.end - start]) for piece in pieces]
            self.deliver(arrived)
            delivered = {piece: crc.crc32c(view) for piece, view in arrived}
            self.note(delivered)
            checksums.update(delivered)
        self.progress.advance(sum(piece.length for piece in batch) if is_first else 0)
        return checksums


def read_range(store: ReadableStore, source: ObjectInfo, start: int, end: int) -> bytes:
    try:
        return store.read(source, start, end)
    except NotFound as error:
        raise CheckpointError(
            f"{store.url(source.name)} was deleted or replaced while it was being read. Try again, "
            "and first keep the one that you want with `tfckpt pin`."
        ) from error


def _batches(
    pieces: Iterable[Piece], size: int = BATCH_BYTES
) -> Iterator[tuple[ObjectInfo, int, int, list[Piece]]]:
    scale = BATCH_BYTES // size  # Pieces that seem larger fill a batch sooner.
    by_source = collections.defaultdict(list)
    for piece in pieces:
        by_source[piece.byte_range.source].append(piece)
    for source in sorted(by_source, key=lambda source: source.name):
        batches = in_batches(by_source[source], lambda p: (p.start * scale, p.end * scale))
        for start, end, batch in batches:
            yield source, start // scale, end // scale, batch
