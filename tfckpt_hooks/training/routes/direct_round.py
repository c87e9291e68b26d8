"""One save's writes on route "direct": pacing them, checking them, and trying them again.

The writing is done by TensorFlow's own client, which has no checksum and cannot be stopped. So
every attempt has names of its own, and a piece counts only once the client has checked it. An
attempt that was given up on may go on writing, even from a later snapshot; nothing ever reads that.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from concurrent.futures import Future
from typing import Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import Index
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.run.checkpoint import read_index
from tfckpt_hooks.run.integrity import find_shard_damage
from tfckpt_hooks.runtime.threads import ThreadPool, in_background, is_done
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.retrying import Retrier
from tfckpt_hooks.storage.store import (
    ABSENT,
    MAX_COMPOSE_SOURCES,
    Body,
    ObjectInfo,
    StoreError,
    TransientError,
)
from tfckpt_hooks.training.routes.base import Snapshot, SnapshotLost
from tfckpt_hooks.training.routes.host_writer import HostWriter
from tfckpt_hooks.training.snapshot.copies import Shard
from tfckpt_hooks.training.tf_errors import brief, is_from_bucket, session_is_gone

_POLL = 0.1
_PACED_SECONDS = 10.0  # Of the byte limit, booked at once. The client's own writes wait behind it.
_DOUBTED_ATTEMPTS = 3  # One 401 may be no more than an expired token, and one reset a hiccup.
_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnimplementedError,
)


class Refused(CheckpointError):
    """A worker may not write to the bucket."""


class _Piece(NamedTuple):
    contents: Index
    data: ObjectInfo


class DirectRound:
    """Its turns end with it, so that a write that hangs holds up no later save."""

    def __init__(
        self, pending: PendingCheckpoint, snapshot: Snapshot, writer: BackgroundPublisher
    ) -> None:
        run, retry = writer.publisher.run, writer.settings.retry
        self._draft = pending
        self._capture = snapshot
        self._store = run.store
        self._pacer = writer.store.pacer.with_turns_of_its_own()
        self._retrier = Retrier(retry, run.clock, run.rng, run.journal.note_retry)
        self._doubted_attempts = min(_DOUBTED_ATTEMPTS, retry.max_attempts or _DOUBTED_ATTEMPTS)
        self._checkers = ThreadPool(writer.settings.rate.max_concurrency, "check")
        self._booking = threading.Lock()
        self._being_paced: set[int] = set()
        self._over = False
        # With an object in the folder, no host makes a marker for it, a name that all would share.
        # And while the bucket is down, no host begins a write that it could not give up.
        first = f"{pending.save.parts}begun"
        self._begun = in_background(
            "direct", lambda: self._store.write(first, Body.of_bytes(b""), ABSENT)
        )

    @property
    def is_being_paced(self) -> bool:
        """Waiting for our own limit is no lack of progress."""
        return bool(self._being_paced)

    def start(self, shard: Shard, host: HostWriter, host_lock: threading.Lock) -> Future[None]:
        """Adds the shard to the draft, in the background."""
        return in_background("direct", functools.partial(self._add, shard, host, host_lock))

    def close(self) -> None:
        self._over = True
        self._checkers.close(timeout=0)

    def _add(self, shard: Shard, host: HostWriter, host_lock: threading.Lock) -> None:
        while not is_done(self._begun, _POLL):
            self._require_wanted(shard)
        self._begun.result()
        arrived: dict[int, _Piece] = {}
        attempts = itertools.count(1)
        self._retrier.call(lambda: self._attempt(shard, host, host_lock, arrived, next(attempts)))
        pieces = [arrived[number] for number in sorted(arrived)]
        data = self._join(shard, [piece.data for piece in pieces])
        index = host.join_indexes(self._capture, [piece.contents for piece in pieces])
        self._require_wanted(shard)
        self._draft.add_remote_shard(shard.number, index, data)
        self._capture.note_progress()

    def _attempt(
        self,
        shard: Shard,
        host: HostWriter,
        host_lock: threading.Lock,
        arrived: dict[int, _Piece],
        attempt: int,
    ) -> None:
        """Adds to `arrived`, and raises unless that is then complete."""
        stem = f"{self._draft.save.parts}shard{shard.number}-try{attempt}-"
        wanted = {n: f"{stem}piece{n}" for n in range(len(host.pieces)) if n not in arrived}
        failure = None
        try:
            with self._holding(shard, host_lock), self._pacer.turn():
                for batch in self._batches(host, list(wanted)):
                    self._wait_for_bytes(shard, sum(map(host.size_of, batch)), attempt)
                    urls = {number: self._store.url(wanted[number]) for number in batch}
                    with self._capture.working_on(shard, self._store.url(stem + "*")):
                        self._write(shard, host, urls, attempt)
        except TransientError as error:
            failure = error
        self._require_wanted(shard)
        files = {info.name: info for info in self._store.list(stem)}
        checks = (functools.partial(self._check, files, prefix) for prefix in wanted.values())
        problem = None
        for number, verdict in zip(wanted, self._checkers.run_all(checks)):
            if isinstance(verdict, _Piece):
                arrived[number] = verdict
                self._capture.note_progress()
            else:
                problem = verdict
        if problem:
            raise failure or TransientError(f"step {self._capture.step}: {shard} {problem}")

    @contextlib.contextmanager
    def _holding(self, shard: Shard, host_lock: threading.Lock) -> Iterator[None]:
        while not host_lock.acquire(timeout=_POLL):
            self._require_wanted(shard)
        try:
            yield
        finally:
            host_lock.release()

    def _batches(self, host: HostWriter, pieces: list[int]) -> Iterator[list[int]]:
        budget = _PACED_SECONDS * (self._pacer.limit.bytes_per_second or math.inf)
        count = int(min(len(pieces), max(1, budget / max(1, host.size_of(0)))))
        return (pieces[at : at + count] for at in range(0, len(pieces), count))

    def _wait_for_bytes(self, shard: Shard, size: int, attempt: int) -> None:
        if attempt == 1:  # Retries must not count as progress.
            self._being_paced.add(shard.number)
        try:
            with self._booking:
                self._require_wanted(shard)
                self._pacer.spend_bytes(size)
        finally:
            self._being_paced.discard(shard.number)
        self._require_wanted(shard)

    def _write(self, shard: Shard, host: HostWriter, urls: dict[int, str], attempt: int) -> None:
        try:
            host.write(self._capture, urls, self._pacer.connections_per_host())
        except tf.errors.OpError as error:
            beyond_doubt = attempt >= self._doubted_attempts
            if session_is_gone(error, beyond_doubt):
                raise SnapshotLost(f"{shard} is out of reach ({brief(error)})") from error
            if isinstance(error, _REFUSALS) and beyond_doubt:
                raise Refused(f"{shard} may not write to the bucket ({brief(error)})") from error
            status = 503 if is_from_bucket(error) else None
            message = f"step {self._capture.step}: {shard}: {brief(error)}"
            raise TransientError(message, status) from error

    def _check(self, files: dict[str, ObjectInfo], prefix: str) -> _Piece | str:
        """The piece, or what is wrong with it."""
        try:
            data = files[f"{prefix}.{names.data_suffix(0, 1)}"]
            index = read_index(self._store, files[f"{prefix}.{names.INDEX}"])
        except KeyError:
            return "is not in the bucket"
        except FormatError as error:
            return f"has a damaged index: {error}"
        problem = find_shard_damage(self._store, data, index.by_shard()[0])
        return problem or _Piece(index, data._replace(crc=self._store.crc_of(data)))

    def _join(self, shard: Shard, objects: Sequence[ObjectInfo]) -> ObjectInfo:
        joined = objects[0]
        for at in range(1, len(objects), MAX_COMPOSE_SOURCES - 1):
            self._require_wanted(shard)
            sources = [joined, *objects[at : at + MAX_COMPOSE_SOURCES - 1]]
            name = f"{self._draft.save.parts}shard{shard.number}-joined{at}"
            joined = self._store.compose(name, sources, ABSENT, consume=True)
        return joined

    def _require_wanted(self, shard: Shard) -> None:
        if self._over or self._draft.has_shard(shard.number):
            raise StoreError(f"{shard} is no longer wanted")
