"""Route "direct": each worker writes its segments to the bucket, when the client says so.

What the workers cannot get there in time is gathered to the stage as well. Their writes go on
meanwhile, and whichever copy of a segment is first to be whole is the one that counts. If the stage
is too small for that, the snapshot waits in memory for the workers.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from tfckpt_hooks.errors import CheckpointError, StoreError, TransientError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import Index
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy import fallback
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.threads import FairSemaphore, ThreadPool, in_background
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.health import PROBE_INTERVAL, UNANSWERED_SECONDS, try_a_write
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo
from tfckpt_hooks.training.routes.base import Refused, Route
from tfckpt_hooks.training.snapshot.snapshot import Snapshot
from tfckpt_hooks.transfer.upload import compose_all

if TYPE_CHECKING:
    from tfckpt_hooks.training.routes.gather import GatherRoute
    from tfckpt_hooks.training.routes.host_writer import HostWriter
    from tfckpt_hooks.training.snapshot.plan import Segment

_SCALARS_BYTES = 256
_PACED_SECONDS = 10.0  # Of the byte limit, booked at once. The client's own writes wait behind it.
_DOUBTED_ATTEMPTS = 3  # One 401 may be no more than an expired token, and one reset a hiccup.


@dataclasses.dataclass(eq=False)
class DirectRoute(Route):
    needs_room = False

    _segments: list[Segment]
    _host_writers: list[HostWriter]
    _gather: GatherRoute
    _connection: Connection
    _reader: RunReader
    _health: Health
    _fits_stage: Callable[[int], bool] = lambda size: True

    def __post_init__(self) -> None:
        self._store = self._connection.single_attempts
        self._clock, self._retry = self._connection.clock, self._connection.retry
        self._session: Any = None
        self._hosts: dict[tuple[str, bool], FairSemaphore] = {}  # Taken while its host writes.
        self._fell_back = False
        self._probing: Future[bool] | None = None
        self._probed = -math.inf

    @property
    def is_writing(self) -> bool:
        return any(host.taken for host in list(self._hosts.values()))

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        if snapshot.session is not self._session:  # Its workers may be new ones.
            self._session = snapshot.session
            self._hosts = collections.defaultdict(lambda: FairSemaphore(self._clock))
        # Their segments wait, or in an outage each save would add to a host's hung writes.
        busy = {host for host, turns in self._hosts.items() if turns.taken}
        if self._health.failure and self._can_gather(pending, snapshot):
            self._gather.fill(pending, snapshot)
            return
        writes = DirectRound(pending, snapshot, self._connection, self._reader)
        with contextlib.closing(writes):
            running = {}
            for segment, writer in zip(self._segments, self._host_writers):
                # The global step often has a shard of its own, which must not hold up the weights.
                lane = segment.host, snapshot.size_of(segment) <= _SCALARS_BYTES
                running[writes.start(segment, writer, self._hosts[lane])] = lane in busy
            reason = self._wait_for_hosts(pending, snapshot, running, writes)
            missing = self._missing(pending)
            self._fell_back = bool(missing)
            if missing and not self._can_gather(pending, snapshot):
                raise CheckpointError(
                    f"step {snapshot.step} cannot be saved: {reason.rstrip('.')}. The stage has "
                    "no room to take it instead. Mend that or give staging_dir a larger disk, "
                    "and start the job again."
                )
            if missing:
                listed = "; ".join(map(str, missing))
                logger.warning(
                    "step %d: %s. Gathering to the stage: %s.", snapshot.step, reason, listed
                )
                snapshot.note_progress()
                self._gather.gather(pending, snapshot, missing)

    def _missing(self, pending: PendingCheckpoint) -> list[Segment]:
        return [segment for segment in self._segments if not pending.has_segment(segment.id)]

    def _can_gather(self, pending: PendingCheckpoint, snapshot: Snapshot) -> bool:
        return self._fits_stage(sum(map(snapshot.size_of, self._missing(pending))))

    def _wait_for_hosts(
        self,
        pending: PendingCheckpoint,
        snapshot: Snapshot,
        running: dict[Future[None], bool],  # With whether its host was busy.
        writes: DirectRound,
    ) -> str:
        """Returns once waiting alone will not do, with the reason why any segment is missing."""
        reason, self._probing = "an earlier write has not returned", None

        def is_over() -> bool:
            nonlocal reason
            snapshot.check()
            for task in [task for task in running if task.done()]:
                del running[task]
                try:
                    task.result()
                except Refused as error:
                    reason = (
                        f"{error}. Saves are slow, and RESTORES MAY FAIL TOO, until the "
                        "workers' service account has roles/storage.objectUser on the bucket"
                    )
                    return True
                except StoreError as error:
                    reason = str(error)
            if writes.is_being_paced:
                snapshot.note_progress()
            if running and not self._can_gather(pending, snapshot):
                self._health.check()
                return False
            # After SIGTERM a busy host is waited for, since a gather may take too long.
            if all(running.values()) and math.isinf(self._clock.exit_at):
                return True
            doubt = self._doubt(pending, snapshot) if running else None
            reason = doubt or reason
            return bool(doubt) or not running

        wait_until(self._clock, is_over, LIMITED_ELSEWHERE)
        return reason

    def _doubt(self, pending: PendingCheckpoint, snapshot: Snapshot) -> str | None:
        sizes = [snapshot.size_of(segment) for segment in self._missing(pending)]
        idle, time_left = self._clock.monotonic() - snapshot.last_progress, self._clock.time_left()
        if fallback.is_last_chance(sizes, time_left):
            return f"only {format_seconds(time_left)} are left"
        patience = min(self._retry.deadline, snapshot.idle_limit or math.inf)
        if math.isinf(time_left) and idle >= fallback.idle_limit(sizes, patience):
            return f"no shard has arrived for {format_seconds(idle)}"
        if self._health.failure:
            return "the writer has given up on the bucket"
        pressed = snapshot.awaited or self._fell_back or math.isfinite(time_left)
        if (pressed or idle >= fallback.gather_seconds(sizes)) and self._bucket_is_failing(pending):
            return "the bucket is failing"
        return None

    def _bucket_is_failing(self, pending: PendingCheckpoint) -> bool:
        """Tells from a probe whether writes fail, since TensorFlow retries them in silence."""
        now = self._clock.monotonic()
        if self._probing is None:
            if now - self._probed >= PROBE_INTERVAL or self._fell_back:
                write = functools.partial(try_a_write, self._store, f"{pending.save.parts}probe")
                probe = functools.partial(self._connection.health.probe, write)
                self._probed, self._probing = now, in_background(self._clock, "probe", probe)
            return False
        if self._probing.done():
            probing, self._probing, self._fell_back = self._probing, None, False
            return not probing.result()
        # The probe may only be queued behind an earlier step's parts.
        return now - max(self._probed, self._health.last_progress()) >= UNANSWERED_SECONDS


class _Piece(NamedTuple):
    contents: Index
    data: ObjectInfo


@dataclasses.dataclass(eq=False)
class DirectRound:
    """Makes one save's writes. Its turns end with it, so a hung one holds up no later save.

    TensorFlow's client has no checksum and cannot be stopped. So every attempt has names of its
    own, and a piece counts only once it is checked. Nothing reads an attempt that was given up.
    """

    _pending: PendingCheckpoint
    _snapshot: Snapshot
    _connection: Connection
    _reader: RunReader

    def __post_init__(self) -> None:
        connection, self._parts = self._connection, self._pending.save.parts
        clock, retry, pacer = connection.clock, connection.retry, connection.pacer
        self._clock, self._store, self._retrier = clock, connection.store, connection.new_retrier()
        self._pacer = pacer.with_turns_of_its_own()
        self._doubted_attempts = min(_DOUBTED_ATTEMPTS, retry.max_attempts or _DOUBTED_ATTEMPTS)
        self._checkers = ThreadPool(clock, pacer.max_concurrency, "check")
        self._booking = FairSemaphore(clock)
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
        """Whether a write waits for our own byte limit, which is no lack of progress."""
        return bool(self._being_paced)

    def start(self, segment: Segment, host: HostWriter, host_turns: FairSemaphore) -> Future[None]:
        """Adds the segment to the pending checkpoint, in the background."""
        return in_background(
            self._clock, "direct", functools.partial(self._add, segment, host, host_turns)
        )

    def close(self) -> None:
        self._over = True

    def _add(self, segment: Segment, host: HostWriter, host_turns: FairSemaphore) -> None:
        wanted = functools.partial(self._require_wanted, segment)
        wait_until(self._clock, self._begun.done, LIMITED_ELSEWHERE, wanted)
        self._begun.result()
        arrived: dict[int, _Piece] = {}
        attempts = itertools.count(1)
        self._retrier.call(
            lambda: self._attempt(segment, host, host_turns, arrived, next(attempts))
        )
        pieces = [arrived[number] for number in sorted(arrived)]
        self._require_wanted(segment)
        stem = f"{self._parts}{segment.id.remote_stem}joined"
        (data,) = compose_all(self._store, self._checkers, stem, [p.data for p in pieces], 1, {})
        index = host.join_indexes(self._snapshot, [piece.contents for piece in pieces])
        self._require_wanted(segment)
        self._pending.add_remote_segment(segment.id, index, data)
        self._snapshot.note_progress()

    def _attempt(
        self,
        segment: Segment,
        host: HostWriter,
        host_turns: FairSemaphore,
        arrived: dict[int, _Piece],
        attempt: int,
    ) -> None:
        """Adds to `arrived`, and raises unless that is then complete."""
        stem = f"{self._parts}{segment.id.remote_stem}try{attempt}-"
        wanted = {n: f"{stem}piece{n}" for n in range(len(host.pieces)) if n not in arrived}
        failure = None
        try:
            with host_turns.take(False, lambda: self._require_wanted(segment)), self._pacer.turn():
                for batch in self._batches(host, list(wanted)):
                    self._wait_for_bytes(segment, sum(map(host.size_of, batch)), attempt)
                    urls = {number: self._store.url(wanted[number]) for number in batch}
                    with self._snapshot.working_on(segment, self._store.url(stem + "*")):
                        connections = self._pacer.connections_per_host()
                        host.write(
                            self._snapshot, urls, connections, attempt >= self._doubted_attempts
                        )
        except TransientError as error:
            failure = error
        self._require_wanted(segment)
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
            raise failure or TransientError(f"step {self._snapshot.step}: {segment} {problem}")

    def _batches(self, host: HostWriter, pieces: list[int]) -> Iterator[list[int]]:
        budget = _PACED_SECONDS * self._pacer.bytes_per_second
        count = int(min(len(pieces), max(1, budget / max(1, *map(host.size_of, pieces)))))
        return (pieces[at : at + count] for at in range(0, len(pieces), count))

    def _wait_for_bytes(self, segment: Segment, size: int, attempt: int) -> None:
        if attempt == 1:  # Retries must not count as progress.
            self._being_paced.add(segment.number)
        try:
            with self._booking.take():
                self._require_wanted(segment)
                self._pacer.spend_bytes(size)
        finally:
            self._being_paced.discard(segment.number)
        self._require_wanted(segment)

    def _check(self, files: dict[str, ObjectInfo], prefix: str) -> _Piece | str:
        """Returns the piece, or what is wrong with it."""
        try:
            data = files[f"{prefix}.{names.data_suffix(0, 1)}"]
            index = self._reader.read_index(files[f"{prefix}.{names.INDEX}"])
        except KeyError:
            return "is not in the bucket"
        except FormatError as error:
            return f"has a damaged index: {error}"
        problem = self._reader.find_shard_damage(data, index.by_shard()[0])
        return problem or _Piece(index, data._replace(crc=self._store.crc_of(data)))

    def _require_wanted(self, segment: Segment) -> None:
        if self._over or self._pending.has_segment(segment.id):
            raise StoreError(f"{segment} is no longer wanted")
