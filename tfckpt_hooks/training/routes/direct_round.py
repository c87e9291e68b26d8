"""One save's writes on route "direct": pacing them, checking them, and trying them again.

The writing is done by TensorFlow's own client, which has no checksum and cannot be stopped. So
every attempt has names of its own, and a piece counts only once the client has checked it. An
attempt that was given up on may go on writing, even from a later snapshot; nothing ever reads that.
"""

from __future__ import annotations

import functools
import itertools
from concurrent.futures import Future
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import Index
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import ThreadPool, Turns, in_background
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, MAX_COMPOSE_SOURCES, Body, ObjectInfo, TransientError
from tfckpt_hooks.training.snapshot.snapshot import Snapshot

if TYPE_CHECKING:
    from tfckpt_hooks.training.routes.host_writer import HostWriter
    from tfckpt_hooks.training.snapshot.copies import Shard

_PACED_SECONDS = 10.0  # Of the byte limit, booked at once. The client's own writes wait behind it.
_DOUBTED_ATTEMPTS = 3  # One 401 may be no more than an expired token, and one reset a hiccup.


class _Piece(NamedTuple):
    contents: Index
    data: ObjectInfo


class DirectRound:
    """Its turns end with it, so that a write that hangs holds up no later save."""

    def __init__(
        self,
        pending: PendingCheckpoint,
        snapshot: Snapshot,
        connection: Connection,
        reader: RunReader,
    ) -> None:
        clock, retry, pacer = connection.clock, connection.retry, connection.pacer
        self._pending, self._parts = pending, pending.save.parts
        self._snapshot = snapshot
        self._reader = reader
        self._clock, self._store, self._retrier = clock, connection.store, connection.new_retrier()
        self._pacer = pacer.with_turns_of_its_own()
        self._doubted_attempts = min(_DOUBTED_ATTEMPTS, retry.max_attempts or _DOUBTED_ATTEMPTS)
        self._checkers = ThreadPool(clock, pacer.max_concurrency, "check")
        self._booking = Turns(clock)
        self._being_paced: set[int] = set()
        self._over = False
        # With an object in the folder, no host makes a marker for it, a name that all would share.
        # And while the bucket is down, no host begins a write that it could not give up.
        first = functools.partial(
            self._store.write, f"{self._parts}begun", Body.of_bytes(b""), ABSENT
        )
        self._begun = in_background(clock, "direct", first)

    @property
    def is_being_paced(self) -> bool:
        """Waiting for our own limit is no lack of progress."""
        return bool(self._being_paced)

    def start(self, shard: Shard, host: HostWriter, host_turns: Turns) -> Future[None]:
        """Adds the shard to the pending checkpoint, in the background."""
        return in_background(
            self._clock, "direct", functools.partial(self._add, shard, host, host_turns)
        )

    def close(self) -> None:
        self._over = True

    def _add(self, shard: Shard, host: HostWriter, host_turns: Turns) -> None:
        wanted = functools.partial(self._require_wanted, shard)
        wait_until(self._clock, self._begun.done, LIMITED_ELSEWHERE, wanted)
        self._begun.result()
        arrived: dict[int, _Piece] = {}
        attempts = itertools.count(1)
        self._retrier.call(lambda: self._attempt(shard, host, host_turns, arrived, next(attempts)))
        pieces = [arrived[number] for number in sorted(arrived)]
        data = self._join(shard, [piece.data for piece in pieces])
        index = host.join_indexes(self._snapshot, [piece.contents for piece in pieces])
        self._require_wanted(shard)
        self._pending.add_remote_shard(shard.number, index, data)
        self._snapshot.note_progress()

    def _attempt(
        self,
        shard: Shard,
        host: HostWriter,
        host_turns: Turns,
        arrived: dict[int, _Piece],
        attempt: int,
    ) -> None:
        """Adds to `arrived`, and raises unless that is then complete."""
        stem = f"{self._parts}shard{shard.number}-try{attempt}-"
        wanted = {n: f"{stem}piece{n}" for n in range(len(host.pieces)) if n not in arrived}
        failure = None
        try:
            with host_turns.take(False, lambda: self._require_wanted(shard)), self._pacer.turn():
                for batch in self._batches(host, list(wanted)):
                    self._wait_for_bytes(shard, sum(map(host.size_of, batch)), attempt)
                    urls = {number: self._store.url(wanted[number]) for number in batch}
                    with self._snapshot.working_on(shard, self._store.url(stem + "*")):
                        connections = self._pacer.connections_per_host()
                        host.write(
                            self._snapshot, urls, connections, attempt >= self._doubted_attempts
                        )
        except TransientError as error:
            failure = error
        self._require_wanted(shard)
        files = {info.name: info for info in self._store.list(stem)}
        checks = (functools.partial(self._check, files, prefix) for prefix in wanted.values())
        problem = None
        for number, verdict in zip(wanted, self._checkers.run_all(checks)):
            if isinstance(verdict, _Piece):
                arrived[number] = verdict
                self._snapshot.note_progress()
            else:
                problem = verdict
        if problem:
            raise failure or TransientError(f"step {self._snapshot.step}: {shard} {problem}")

    def _batches(self, host: HostWriter, pieces: list[int]) -> Iterator[list[int]]:
        budget = _PACED_SECONDS * self._pacer.bytes_per_second
        count = int(min(len(pieces), max(1, budget / max(1, host.size_of(0)))))
        return (pieces[at : at + count] for at in range(0, len(pieces), count))

    def _wait_for_bytes(self, shard: Shard, size: int, attempt: int) -> None:
        if attempt == 1:  # Retries must not count as progress.
            self._being_paced.add(shard.number)
        try:
            with self._booking.take():
                self._require_wanted(shard)
                self._pacer.spend_bytes(size)
        finally:
            self._being_paced.discard(shard.number)
        self._require_wanted(shard)

    def _check(self, files: dict[str, ObjectInfo], prefix: str) -> _Piece | str:
        """The piece, or what is wrong with it."""
        try:
            data = files[f"{prefix}.{names.data_suffix(0, 1)}"]
            index = self._reader.read_index(files[f"{prefix}.{names.INDEX}"])
        except KeyError:
            return "is not in the bucket"
        except FormatError as error:
            return f"has a damaged index: {error}"
        problem = self._reader.find_shard_damage(data, index.by_shard()[0])
        return problem or _Piece(index, data._replace(crc=self._store.crc_of(data)))

    def _join(self, shard: Shard, objects: Sequence[ObjectInfo]) -> ObjectInfo:
        joined = objects[0]
        for at in range(1, len(objects), MAX_COMPOSE_SOURCES - 1):
            self._require_wanted(shard)
            sources = [joined, *objects[at : at + MAX_COMPOSE_SOURCES - 1]]
            name = f"{self._parts}shard{shard.number}-joined{at}"
            joined = self._store.compose(name, sources, ABSENT, consume=True)
        return joined

    def _require_wanted(self, shard: Shard) -> None:
        if self._over or self._pending.has_shard(shard.number):
            raise StoreError(f"{shard} is no longer wanted")
