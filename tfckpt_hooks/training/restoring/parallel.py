"""Restores a checkpoint from a bucket over many connections."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Any, Iterator, Sequence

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
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.stage.open_shards import StagedShards
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches.loop import adding_our_ops
from tfckpt_hooks.training.patches.restore_ops import Loader, Read
from tfckpt_hooks.training.restoring.graph import HostRead, RestoreGraph
from tfckpt_hooks.training.restoring.source import Stored, damage_remedy, is_whole, locate
from tfckpt_hooks.training.tf_errors import Cause, as_attempt
from tfckpt_hooks.transfer.scan import Piece, Scanner

_REPORT_INTERVAL = 10.0
_MOST_THREADS = 32  # Each holds one piece.
_FEEDERS = 4  # A feed copies its piece several times, and malloc keeps that room for each thread.


@dataclasses.dataclass(eq=False)
class ParallelRestore:
    """Stands in for the restores of one graph."""

    _connection: Connection
    _rate: RateLimit
    _staged: StagedShards = dataclasses.field(default_factory=StagedShards)

    def __post_init__(self) -> None:
        self._clock, self._rng = self._connection.clock, self._connection.rng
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
                self._graphs[key] = RestoreGraph(reads, stored, self._rate.connections_per_host)
        graph = self._graphs[key]
        return functools.partial(self._load, path, graph, stored) if graph.fits(stored) else None

    def _locate(self, path: str, reads: Sequence[Read]) -> list[Stored]:
        folder, prefix = names.split_path(path)
        with self._connection.patient_store(folder) as store:
            reader = RunReader(store)
            checkpoint = reader.find(prefix)
            if not (checkpoint and checkpoint.has_all_files):
                raise FormatError("it lacks files")
            self._busy_until = self._clock.monotonic() + checkpoint.size / SLOWEST_SOUND_SPEED
            return locate(reader, checkpoint, reads)

    @contextlib.contextmanager
    def _load(
        self, path: str, graph: RestoreGraph, stored: list[Stored], session: Any
    ) -> Iterator[dict[Any, Any]]:
        clock, ticket = self._clock, self._rng.randrange(1, 2**62)
        started, progress = clock.monotonic(), Progress(clock)
        size = format_size(sum(one.stretch.size for one in stored))

        def report() -> None:
            done, seconds = format_size(progress.done), format_seconds(clock.monotonic() - started)
            logger.info("Restoring %s: %s of %s, after %s.", path, done, size, seconds)

        with repeating(clock, "restore-progress", _REPORT_INTERVAL, report):
            if graph.fed:
                self._feed(path, graph, stored, session, ticket, progress)
            if graph.host_reads:
                self._have_hosts_read(path, graph, stored, session, ticket, progress)
            yield {graph.ticket: ticket}
        seconds = format_seconds(clock.monotonic() - started)
        logger.info(
            "Restored %s: %s in %s, in %s.", path, size, count(len(stored), "tensor"), seconds
        )

    def _feed(
        self,
        path: str,
        graph: RestoreGraph,
        stored: list[Stored],
        session: Any,
        ticket: int,
        progress: Progress,
    ) -> None:
        def deliver(arrived: list[tuple[Piece, memoryview]]) -> None:
            pieces = [(piece.stretch.offset, piece.at, data) for piece, data in arrived]
            feeders.run_all([functools.partial(graph.buffers.write, session, ticket, pieces)])

        feeders = ThreadPool(self._clock, _FEEDERS, "feed")
        graph.buffers.allocate(session, ticket)
        folder, threads = names.split_path(path)[0], 2 * self._rate.max_concurrency
        pool = ThreadPool(self._clock, min(threads, _MOST_THREADS), "restore")
        with self._connection.patient_store(folder) as store:
            scanner = Scanner(store, pool, progress, deliver, self._staged.read)
            try:
                scanner.scan([stored[number].stretch for number in graph.fed], damage_remedy(path))
            except CheckpointError as error:
                if isinstance(error.__cause__, NotFound):  # As stock's restore would say.
                    raise tf.errors.NotFoundError(None, None, str(error)) from error
                raise

    def _have_hosts_read(
        self,
        path: str,
        graph: RestoreGraph,
        stored: list[Stored],
        session: Any,
        ticket: int,
        progress: Progress,
    ) -> None:
        def read(own: HostRead) -> None:
            own.line.call(session, [ticket], [path])
            progress.advance(sum(stored[number].stretch.size for number in own.numbers))

        def read_patiently(own: HostRead) -> None:
            run, remedies = functools.partial(read, own), {Cause.BAD_READ: damage_remedy(path)}
            retrier.call(as_attempt(f"read {path} on a host", run, look, remedies=remedies))

        retrier, look = (
            self._connection.new_retrier(),
            functools.partial(is_whole, self._connection),
        )
        graph.board.warm_up(session)
        pool = ThreadPool(self._clock, len(graph.host_reads), "restore")
        pool.run_all(functools.partial(read_patiently, own) for own in graph.host_reads)
