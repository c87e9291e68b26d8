"""Restores a checkpoint from a bucket over many connections."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Any, Iterable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import (
    CheckpointError,
    NotFound,
    RetriesExhausted,
    SettingError,
    StoreError,
)
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy.fallback import SLOWEST_SOUND_SPEED
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.units import count, format_seconds, format_size
from tfckpt_hooks.run.reader import RunReader, is_whole
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.stage.open_shards import StagedShards
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches.loop import adding_our_ops
from tfckpt_hooks.training.patches.restore_ops import Loader, Read
from tfckpt_hooks.training.restoring.graph import HostRead, RestoreGraph
from tfckpt_hooks.training.restoring.source import Stored, damage_remedy, locate
from tfckpt_hooks.training.tf_errors import Cause, as_attempt
from tfckpt_hooks.transfer.scan import Piece, Scanner

_REPORT_INTERVAL = 10.0
_MOST_THREADS = 32  # Each holds one piece.
_SETTLING_LIMIT = 30.0
_FEEDERS = 4  # A feed copies its piece several times, and malloc keeps that room for each thread.


@dataclasses.dataclass(eq=False)
class ParallelRestore:
    """Stands in for the restores of one graph."""

    _connection: Connection
    _rate: RateLimit
    _staged: StagedShards = dataclasses.field(default_factory=StagedShards)

    def __post_init__(self) -> None:
        self._clock = self._connection.clock
        self._graphs: dict[str, RestoreGraph] = {}
        self._busy_until = -math.inf

    def busy_until(self) -> float:
        """Returns when the restore that was last prepared would end, at the slowest sound speed."""
        return self._busy_until

    def prepare(self, path: str, reads: Sequence[Read]) -> Loader | None:
        """Adds the ops for these reads and returns their loader. None leaves them as they are."""
        if not path.startswith("gs://"):
            return None
        try:
            stored = self._locate(path, reads)
        except RetriesExhausted:
            raise
        except (FormatError, SettingError, StoreError) as error:  # Workers may see what we do not.
            logger.info("%s is left to TensorFlow's own restore: %s.", path, error)
            return None
        key = reads[0].tensor.name
        if key not in self._graphs:
            with adding_our_ops():
                self._graphs[key] = RestoreGraph(
                    reads, stored, self._rate.connections_per_host, self._connection.thresholds
                )
        graph = self._graphs[key]
        if not graph.fits(stored):
            return None
        load = functools.partial(_Load, self._connection, self._rate, self._staged, graph)
        return lambda session: load(path, stored, session).bringing_values()

    def _locate(self, path: str, reads: Sequence[Read]) -> list[Stored]:
        folder, prefix = names.split_path(path)
        with self._connection.patient_store(folder) as store:
            reader = RunReader(store)
            checkpoint = reader.find(prefix)
            if not (checkpoint and checkpoint.has_all_files):
                raise FormatError("it lacks files")
            self._busy_until = self._clock.monotonic() + checkpoint.size / SLOWEST_SOUND_SPEED
            return locate(reader, checkpoint, reads)


@dataclasses.dataclass(eq=False)
class _Load:
    """One attempt to bring a checkpoint's values to the hosts of one session."""

    _connection: Connection
    _rate: RateLimit
    _staged: StagedShards
    _graph: RestoreGraph
    _path: str
    _stored: list[Stored]
    _session: Any

    def __post_init__(self) -> None:
        clock = self._clock = self._connection.clock
        self._ticket = self._connection.rng.randrange(1, 2**62)
        self._progress = Progress(clock)
        self._feeders = ThreadPool(clock, _FEEDERS, "feed")
        self._readers = ThreadPool(clock, len(self._graph.host_reads), "restore")
        self._has_failed = False

    @contextlib.contextmanager
    def bringing_values(self) -> Iterator[dict[Any, Any]]:
        """Yields the feeds with which the graph takes the values. A failure frees them."""
        clock, path, graph, started = self._clock, self._path, self._graph, self._clock.monotonic()
        size = format_size(self._size_of(range(len(self._stored))))

        def elapsed() -> str:
            return format_seconds(clock.monotonic() - started)

        def report() -> None:
            done = format_size(self._progress.done)
            logger.info("Restoring %s: %s of %s, after %s.", path, done, size, elapsed())

        try:
            with repeating(clock, "restore-progress", _REPORT_INTERVAL, report):
                if graph.fed:
                    self._feed()
                if graph.host_reads:
                    graph.board.warm_up(self._session)
                    reads = (functools.partial(self._have_host_read, r) for r in graph.host_reads)
                    self._readers.run_all(reads)
                yield {graph.ticket: self._ticket}
        except Exception:
            self._free_buffers()
            raise
        tensors = count(len(self._stored), "tensor")
        logger.info("Restored %s: %s in %s, in %s.", path, size, tensors, elapsed())

    def _size_of(self, numbers: Iterable[int]) -> int:
        return sum(self._stored[number].byte_range.size for number in numbers)

    def _feed(self) -> None:
        graph, path = self._graph, self._path

        def write(arrived: list[tuple[Piece, memoryview]]) -> None:
            if not self._has_failed:
                pieces = [(piece.byte_range.number, piece.at, data) for piece, data in arrived]
                graph.buffers.write(self._session, self._ticket, pieces)

        def deliver(arrived: list[tuple[Piece, memoryview]]) -> None:
            self._feeders.run_all([functools.partial(write, arrived)])

        graph.buffers.allocate(self._session, self._ticket)
        threads = min(2 * self._rate.max_concurrency, _MOST_THREADS)
        pool = ThreadPool(self._clock, threads, "restore")
        with self._connection.patient_store(names.split_path(path)[0]) as store:
            scanner = Scanner(store, pool, self._progress, deliver, self._staged.read)
            try:
                scanner.scan([self._stored[n].byte_range for n in graph.fed], damage_remedy(path))
            except CheckpointError as error:
                if isinstance(error.__cause__, NotFound):  # As stock's restore would say.
                    raise tf.errors.NotFoundError(None, None, str(error)) from error
                raise

    def _have_host_read(self, read: HostRead) -> None:
        def call() -> None:
            if not self._has_failed:
                read.line.call(self._session, [self._ticket], [self._path])

        look = functools.partial(is_whole, self._connection)
        remedies = {Cause.BAD_READ: damage_remedy(self._path)}
        attempt = as_attempt(f"read {self._path} on a host", call, look, remedies=remedies)
        self._connection.new_retrier().call(attempt)
        self._progress.advance(self._size_of(read.numbers))

    def _free_buffers(self) -> None:
        """Empties the hosts' staging maps, which on a worker outlive the session."""
        self._has_failed = True
        self._readers.wait_until_idle(_SETTLING_LIMIT)
        # A write whose buffer has gone would wait for it for ever.
        if self._feeders.wait_until_idle(_SETTLING_LIMIT):
            with contextlib.suppress(tf.errors.OpError):  # A host is lost. The next try clears.
                self._session.run(self._graph.clear_ops)
