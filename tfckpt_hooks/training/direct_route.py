"""Route "direct": each worker writes its shard to the bucket, when the client says so.

The writing is done by TensorFlow's own client, which has no checksum and cannot be stopped. So
every attempt gets a folder of its own, and counts only once the client has checked it. An attempt
that was given up on may go on writing, even from a later snapshot; nothing ever reads its folder.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import threading
import time
from concurrent.futures import Future
from typing import Any, Iterable, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import Index
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.publish.draft import Draft
from tfckpt_hooks.publish.ownership import new_id
from tfckpt_hooks.publish.survey import find_shard_damage, read_index
from tfckpt_hooks.publish.workers import in_background, is_done
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.storage.pacing import Pacer
from tfckpt_hooks.storage.retrying import Retrier
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, StoreError, TransientError
from tfckpt_hooks.training.capture import SLOWEST_SOUND_SPEED, Capture, Route, SnapshotLost, brief
from tfckpt_hooks.training.gather_route import GatherRoute
from tfckpt_hooks.training.local_route import save_op
from tfckpt_hooks.training.snapshot import Shard

_IDLE_LIMIT = 120.0
_PROBE_INTERVAL = 2.0
_PROBE_LIMIT = 5.0
_PROBE_ATTEMPTS = 5
_REFUSED_ATTEMPTS = 3  # One 401 may be no more than an expired token.
_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnimplementedError,
)


class _Written(NamedTuple):
    contents: Index
    data: ObjectInfo


class _Refused(CheckpointError):
    """A worker may not write to the bucket."""


class _Round:
    """One save's attempts. Its limits end with it, so that a write that hangs holds up no other."""

    def __init__(self, draft: Draft, capture: Capture, writer: Writer, hosts: set[str]) -> None:
        self.draft = draft
        self.capture = capture
        self.over = False
        self.being_paced: set[int] = set()
        self.turns = Pacer(writer.settings.rate, writer.clock)
        # A write takes one of the threads that its host trains on, so each makes one at a time.
        self.hosts = {host: threading.Lock() for host in hosts}


class DirectRoute(Route):
    def __init__(self, shards: list[Shard], writer: Writer) -> None:
        self._shards = shards
        self._writer = writer
        self._fallback = GatherRoute(shards)
        self._prefixes = []
        for shard in shards:
            with tf.device(shard.host):
                self._prefixes.append(tf.placeholder(tf.string, [], "prefix"))
        # A signature for each shard, so that one frozen host holds up no other.
        self._saves = list(map(save_op, shards, self._prefixes))
        run = writer.publisher.run
        self._bytes = Pacer(writer.settings.rate, writer.clock)
        self._retrier = Retrier(writer.settings.retry, run.clock, run.rng, run.journal.note_retry)
        self._refused_attempts = min(
            _REFUSED_ATTEMPTS, writer.settings.retry.max_attempts or _REFUSED_ATTEMPTS
        )
        self._session: Any = None
        self._tasks: dict[int, Future[_Written]] = {}
        self._fell_back = False

    def fill(self, draft: Draft, capture: Capture) -> None:
        if capture.session is not self._session:  # Its workers may be new ones.
            self._session, self._tasks = capture.session, {}
        busy = {self._shards[n].host for n, task in self._tasks.items() if not task.done()}
        free = {shard.host for shard in self._shards} - busy
        missing, this_round = list(self._shards), _Round(draft, capture, self._writer, free)
        try:
            reason = self._direct(this_round, missing)
        finally:
            this_round.over = True
        self._fell_back = bool(missing)
        if missing:
            listed = "; ".join(map(str, missing))
            logger.warning("step %d: %s. Gathering to the stage: %s.", capture.step, reason, listed)
            capture.note_progress()
            self._fallback.gather(draft, capture, missing)

    def _direct(self, this_round: _Round, missing: list[Shard]) -> str:
        """Takes shards off `missing` as they arrive. Returns why any are left."""
        capture = this_round.capture
        reason = "an earlier write has not returned"
        running = {self._start(this_round, s): s for s in missing if s.host in this_round.hosts}
        next_probe = 0.0
        while running:
            done, _ = concurrent.futures.wait(running, 0.1, concurrent.futures.FIRST_COMPLETED)
            capture.check()
            for task in done:
                shard = running.pop(task)
                try:
                    this_round.draft.add_remote_shard(shard.number, *task.result())
                    missing.remove(shard)
                    capture.note_progress()
                except _Refused as error:
                    return (
                        f"{error}. Saves are slow, and RESTORES WILL FAIL TOO, until the "
                        "workers' service account has roles/storage.objectUser on the bucket"
                    )
                except StoreError as error:
                    reason = str(error)
            if this_round.being_paced:
                capture.note_progress()
            idle = time.monotonic() - capture.last_progress
            if running and idle >= self._idle_limit(capture, running.values()):
                return f"no shard has arrived for {format_seconds(idle)}"
            in_doubt = capture.awaited or self._fell_back or idle >= _IDLE_LIMIT
            if running and in_doubt and time.monotonic() >= next_probe:
                if not self._bucket_is_up(this_round.draft):
                    return "the bucket is failing"
                next_probe = time.monotonic() + _PROBE_INTERVAL
        return reason

    def _idle_limit(self, capture: Capture, running: Iterable[Shard]) -> float:
        """Long enough for the largest shard, yet leaving time to gather before anyone gives up."""
        needed = max(_IDLE_LIMIT, max(map(capture.size_of, running)) / SLOWEST_SOUND_SPEED)
        patience = min(self._writer.settings.retry.deadline, capture.idle_limit or float("inf"))
        return min(needed, patience / 2)

    def _start(self, this_round: _Round, shard: Shard) -> Future[_Written]:
        attempts = itertools.count(1)

        def write() -> _Written:
            return self._retrier.call(lambda: self._attempt(this_round, shard, next(attempts)))

        self._tasks[shard.number] = in_background("direct", write)
        return self._tasks[shard.number]

    def _attempt(self, this_round: _Round, shard: Shard, attempt: int) -> _Written:
        capture, store = this_round.capture, self._writer.publisher.run.store
        prefix = f"{this_round.draft.save.parts}shard{shard.number}-try{attempt}/bundle"
        with this_round.hosts[shard.host], this_round.turns.turn():
            self._wait_for_bytes(this_round, shard, attempt)
            with capture.working_on(shard, store.url(prefix)):
                self._write(capture, shard, store.url(prefix), attempt)
        if this_round.over:
            raise StoreError(f"{shard} came too late")
        files = {info.name[len(prefix) + 1 :]: info for info in store.list(f"{prefix}.")}
        try:
            index, data = read_index(store, files[names.INDEX]), files[names.data_suffix(0, 1)]
            problem = find_shard_damage(store, data, index.by_shard()[0])
        except KeyError:
            problem = "is not in the bucket"
        except FormatError as error:
            problem = f"has a damaged index: {error}"
        if problem:
            raise TransientError(f"step {capture.step}: {shard} {problem}")
        return _Written(index, data._replace(crc=store.crc_of(data)))

    def _wait_for_bytes(self, this_round: _Round, shard: Shard, attempt: int) -> None:
        if not this_round.over:
            if attempt == 1:  # Our own limit is no lack of progress, but retries must not count.
                this_round.being_paced.add(shard.number)
            self._bytes.spend_bytes(this_round.capture.size_of(shard))
            this_round.being_paced.discard(shard.number)
        if this_round.over:
            raise StoreError(f"{shard} is no longer wanted")

    def _write(self, capture: Capture, shard: Shard, url: str, attempt: int) -> None:
        try:
            capture.run(self._saves[shard.number], {self._prefixes[shard.number]: url})
        except tf.errors.CancelledError as error:
            raise SnapshotLost("its session was closed") from error
        except tf.errors.OpError as error:
            if isinstance(error, _REFUSALS) and attempt >= self._refused_attempts:
                raise _Refused(f"{shard} may not write to the bucket ({brief(error)})") from error
            status = 503 if "HTTP response code" in error.message else None
            raise TransientError(f"step {capture.step}: {shard}: {brief(error)}", status) from error

    def _bucket_is_up(self, draft: Draft) -> bool:
        """TensorFlow retries in silence for minutes, so the client asks the bucket itself."""
        probe = in_background("probe", functools.partial(self._probe, draft))
        if is_done(probe, _PROBE_LIMIT):
            return probe.result()
        # The probe may only be queued behind an earlier step's parts.
        return time.monotonic() - self._writer.last_progress() < _PROBE_LIMIT / 2

    def _probe(self, draft: Draft) -> bool:
        for _ in range(_PROBE_ATTEMPTS):
            name = f"{draft.save.parts}probe-{new_id(self._writer.publisher.run.rng)}"
            try:
                self._writer.store.write(name, Body.of_bytes(b""), ABSENT)
                return True
            except CheckpointError:
                time.sleep(0.1)
        return False
