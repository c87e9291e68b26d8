"""Downloads the tensors that an export casts or transposes, and writes them changed."""

from __future__ import annotations

import collections
import contextlib
import mmap
import threading
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, NamedTuple, Sequence, Tuple, TypeVar

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.dtypes import DTYPES
from tfckpt_hooks.formats.tensors import Part, Tensor
from tfckpt_hooks.operations.destination import Refused
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import crc_of_file
from tfckpt_hooks.transfer.download import REMEDY, Journal
from tfckpt_hooks.transfer.scan import ByteRange, Piece, Scanner

T = TypeVar("T")
Checksums = Dict[Tuple[Path, int], int]  # Of what was written, by its file and offset.

CASTABLE = ("bfloat16", "float16", "float32", "float64")
_REQUEST_BYTES = 2 * MIB  # Each request in flight takes about three times its size.
_SMALLEST_GROUP = 8 * MIB
_BUFFERS = 56 * MIB  # Or twice the largest tensor, if that is more.


class Conversion(NamedTuple):
    """A stored tensor, and what an export makes of it."""

    source: Tensor
    target: Tensor
    is_transposed: bool = False

    @property
    def changes_bytes(self) -> bool:
        return self.is_transposed or self.source.dtype != self.target.dtype


class Job(NamedTuple):
    conversion: Conversion
    ranges: Sequence[ByteRange]  # With offsets in the joined source.
    path: Path
    offset: int


def plan(source: Tensor, dtype: str | None, name: str = "", transpose: bool = False) -> Conversion:
    """Plans to rename and transpose it, and to cast it if it holds floating-point numbers."""
    target = source._replace(key=name.encode() or source.key)
    wanted = dtype if dtype and source.dtype in CASTABLE else source.dtype
    if wanted != source.dtype or transpose:
        if not source.is_joinable:
            raise CheckpointError(
                f"{source.name} has slices that do not make up the whole. Use --exclude."
            )
        numbers = {known.name: (number, known.width or 0) for number, known in DTYPES.items()}
        (number, width), (_, source_width) = numbers[wanted], numbers[source.dtype]
        size = source.size // source_width * width
        entry = source.entry._replace(dtype=number, size=size, slices=())
        shape = source.shape[::-1] if transpose else source.shape
        target = Tensor(target.key, entry, shape, (Part(target.key, entry, ()),))
    return Conversion(source, target, transpose)


@contextlib.contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CheckpointError(
            f"This export needs NumPy and gin-config, the extra `export` ({error}). "
            "Run: pip install numpy gin-config"
        ) from error


def in_groups(items: Iterable[T], size_of: Callable[[T], int], most: int) -> list[list[T]]:
    """Groups neighbours up to that size. A larger item is alone in its group."""
    groups: list[list[T]] = []
    size = 0
    for item in items:
        size += size_of(item)
        if not groups or size > most:
            groups.append([])
            size = size_of(item)
        groups[-1].append(item)
    return groups


class Converter:
    """Downloads, converts and writes tensors in groups, some arriving as others are written."""

    def __init__(self, connection: Connection, progress: Progress, journal: Journal) -> None:
        with importing_extra():
            from tfckpt_hooks.formats import casting
        self._convert = casting.convert
        self._connection, self._progress, self._journal = connection, progress, journal
        self._lock, self._has_ended = threading.Lock(), False
        self._checksums: Checksums = {}

    def run(self, jobs: Sequence[Job]) -> Checksums:
        """Writes each tensor, unless the journal says that an earlier run did."""
        jobs = sorted(jobs, key=lambda job: (job.ranges[0].source.name, job.ranges[0].start))
        most = max(_SMALLEST_GROUP, *(job.conversion.source.size for job in jobs))
        groups = collections.deque(in_groups(jobs, lambda job: job.conversion.source.size, most))
        workers = max(2, _BUFFERS // most)

        def work() -> None:
            buffer = memoryview(mmap.mmap(-1, most, mmap.MAP_PRIVATE))  # malloc would keep it.
            while group := next_group():
                self._run_group(group, buffer)

        def next_group() -> list[Job]:
            with self._unless_ended():
                return groups.popleft() if groups else []

        try:
            ThreadPool(self._connection.clock, workers, "convert").run_all([work] * workers)
            return self._checksums
        finally:
            with self._lock:
                self._has_ended = True

    @contextlib.contextmanager
    def _unless_ended(self) -> Iterator[None]:
        """Stops the groups that outlive a failure, whose files may be the next export's."""
        with self._lock:
            if self._has_ended:
                raise CheckpointError("The export has ended.")
            yield

    def _run_group(self, group: list[Job], buffer: memoryview) -> None:
        jobs, buffers = [job for job in group if not self._is_written(job)], []
        for job in jobs:
            buffers.append(buffer[: job.conversion.source.size])
            buffer = buffer[job.conversion.source.size :]

        def deliver(arrived: list[tuple[Piece, memoryview]]) -> None:
            for piece, data in arrived:
                for offset, run in piece.cut(data):
                    buffers[piece.byte_range.number][offset : offset + len(run)] = run

        ranges = [one._replace(number=n) for n, job in enumerate(jobs) for one in job.ranges]
        store, pool = self._connection.store, self._connection.pool
        scanner = Scanner(store, pool, self._progress, deliver, request_bytes=_REQUEST_BYTES)
        scanner.scan(ranges, REMEDY)
        for job, data in zip(jobs, buffers):
            checksum = self._checksums[job.path, job.offset] = self._write(job, data)
            with self._unless_ended():
                self._journal.add([_entry(job, checksum)])

    def _is_written(self, job: Job) -> bool:
        if not self._journal.earlier:
            return False
        end = job.offset + job.conversion.target.size
        checksum = crc_of_file(job.path, job.offset, end)
        if _entry(job, checksum) not in self._journal:
            return False
        self._checksums[job.path, job.offset] = checksum
        self._progress.advance(job.conversion.source.size)
        return True

    def _write(self, job: Job, data: memoryview) -> int:
        """Converts and writes one tensor, and returns the CRC of what it wrote."""
        (source, target, is_transposed), checksum = job.conversion, 0
        rows = source.shape[0] if is_transposed else 0
        at = job.offset
        try:
            for block in self._convert(data, source.dtype, target.dtype, rows):
                with self._unless_ended(), open(job.path, "rb+") as file:
                    file.seek(at)
                    at += file.write(block)
                checksum = crc.crc32c(block, checksum)
        except OverflowError as error:
            raise Refused(
                f"{source.name} holds {error}, which would overflow {target.dtype}. "
                "Choose a --dtype with a wider range."
            ) from None
        return checksum


def _entry(job: Job, checksum: int) -> str:
    """Returns a tensor's line in the journal, which no other step's tensor shares."""
    source, target, is_transposed = job.conversion
    stored = [(part.extents, part.entry.crc) for part in source.parts]
    return repr((stored, source.dtype, target.dtype, is_transposed, checksum))
