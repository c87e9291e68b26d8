"""Files that bypass the Saver, such as event files, on their way to the bucket.

Writers hand over bytes and return at once. The bytes wait in memory, then in the stage while the
bucket is down: as `NAME@whole` to replace a file, or `NAME@OFFSET` to append to one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import threading
from pathlib import Path
from typing import Callable, Iterator
from urllib.parse import quote, unquote

from tfckpt_hooks.errors import CheckpointError, Forbidden, StoreError, WriterConflictError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.run.ownership import despite_races, new_id
from tfckpt_hooks.runtime.clock import Cancelled, Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import ticks, wait_until
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.appending import write_by_consuming_append
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body, Chunk, ObjectInfo, generation_of

_SPOOLED = re.compile(r"(.+)@(whole|[0-9]+)")
_OFFSET = re.compile(r"[0-9]{12}")
_OPERATIVE_CONFIG = "operative_config.gin"
_MAX_UNSPOOLED_BYTES = 2**30
# A bucket may bill a copy of the whole file for each append, so a larger one goes on in another.
_MAX_APPENDED_TO_BYTES = 2**20
_SEND_INTERVAL = 30.0
_SPOOL_INTERVAL = 10.0
_OWNER_CHECK_INTERVAL = 5.0
_LONGEST_WAIT = 300.0
_LAST_SPOOL_LIMIT = 30.0
_FLUSH_LIMIT = 3.0
_FREE_FLUSH_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class _Segment:
    name: str
    offset: int | None
    size: int
    data: bytes | None  # None once it is on disk.

    @property
    def file_name(self) -> str:
        return f"{quote(self.name, safe='')}@{'whole' if self.offset is None else self.offset}"


class SideFiles:
    """`charge(size, force)` books room in the stage, and says whether there was any."""

    def __init__(
        self,
        connection: Connection,
        stage: Stage,
        confirm_ownership: Callable[[], None],
        charge: Callable[[int, bool], bool] = lambda *_: True,
    ) -> None:
        self._store, self._rng = connection.store, connection.rng
        self._confirm_ownership = confirm_ownership
        self.folder, self._disk = stage.side, stage.disk
        self._charge = charge
        self._memory_lock = threading.Lock()
        self._disk_lock = threading.Lock()  # Apart, so that `append` never waits for the disk.
        self._segments: list[_Segment] = []
        self._tails: dict[str, bytearray] = {}
        self._lengths: dict[str, int] = {}
        self._continued_at: dict[str, int] = {}
        self._size_limit = _MAX_APPENDED_TO_BYTES if connection.location.bucket else math.inf
        self._may_consume: bool | None = None  # Until the first append has tried it.
        self._overflowing = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._segments or self._tails)

    def is_unsent(self, name: str) -> bool:
        with self._memory_lock:
            return name in self._tails or any(segment.name == name for segment in self._segments)

    def load(self) -> None:
        """Takes on what an earlier job left in the stage."""
        found = []
        for path in self.folder.iterdir():
            match = _SPOOLED.fullmatch(path.name)
            if match:
                offset = None if match[2] == "whole" else int(match[2])
                found.append(_Segment(unquote(match[1]), offset, path.stat().st_size, None))
                self._charge(found[-1].size, True)
            else:
                self._disk.remove(path)
        self._segments[:0] = sorted(found, key=lambda s: (s.name, s.offset or 0))

    def put(self, name: str, data: bytes) -> None:
        with self._memory_lock:
            self._segments.append(_Segment(name, None, len(data), data))

    def append(self, name: str, data: bytes) -> None:
        if not self._overflowing:
            with self._memory_lock:
                self._tails.setdefault(name, bytearray()).extend(data)

    def spool(self) -> None:
        """Moves what waits in memory to the stage, as far as there is room."""
        with self._disk_lock:
            waiting = [segment for segment in self._seal() if segment.data is not None]
            while waiting and self._spool_one(waiting[0]):
                waiting.pop(0)
        overflowing = sum(segment.size for segment in waiting) > _MAX_UNSPOOLED_BYTES
        if overflowing and not self._overflowing:
            logger.warning("Summaries are being dropped: the bucket is down and the stage is full.")
        self._overflowing = overflowing

    def send(self) -> None:
        gone = [s for s in self._seal() if s.data is None and not self._path(s).exists()]
        if gone:
            logger.warning("Some summaries are lost: they were deleted from %s.", self.folder)
            self._forget(gone)
        by_name = sorted(self._seal(), key=lambda segment: segment.name)
        for name, group in itertools.groupby(by_name, key=lambda segment: segment.name):
            segments = list(group)
            despite_races(functools.partial(self._send, name, segments))
            if name == _OPERATIVE_CONFIG:
                self._keep_a_copy(segments[-1])
            self._forget(segments)

    def _keep_a_copy(self, segment: _Segment) -> None:
        """Leaves it in the stage too, for a push to another run while this one's bucket is down."""
        copy = self.folder.with_name(segment.name)
        with contextlib.suppress(OSError):
            self._disk.write(copy.with_suffix(".tmp"), map(bytes, self._body([segment]).chunks()))
            self._disk.rename(copy.with_suffix(".tmp"), copy)

    def _seal(self) -> list[_Segment]:
        with self._memory_lock:
            for name, tail in self._tails.items():
                offset = self._lengths.get(name, 0)
                self._segments.append(_Segment(name, offset, len(tail), bytes(tail)))
                self._lengths[name] = offset + len(tail)
            self._tails.clear()
            return list(self._segments)

    def _spool_one(self, segment: _Segment) -> bool:
        assert segment.data is not None
        path = self._path(segment)
        # A newer whole file waits in memory for the older, which may be in mid-upload.
        if path.exists():
            return True
        if not self._charge(segment.size, False):
            return False
        try:
            self._disk.replace_durably(path, segment.data)
        except OSError:
            self._charge(-segment.size, True)
            with contextlib.suppress(OSError):
                self._disk.remove(path.with_name(path.name + ".tmp"))
            return False
        segment.data = None
        return True

    def _forget(self, segments: list[_Segment]) -> None:
        with self._disk_lock:
            for segment in segments:
                if segment.data is None:
                    self._disk.remove(self._path(segment))
                    self._charge(-segment.size, True)
                with self._memory_lock:
                    self._segments.remove(segment)

    def _send(self, name: str, segments: list[_Segment]) -> None:
        if segments[0].offset is None:
            self._replace(name, self._body(segments[-1:]))
        else:
            self._extend(name, segments)

    def _replace(self, name: str, body: Body) -> None:
        store = self._store
        old = store.stat(name)
        if old is None or (old.size, store.crc_of(old)) != (body.size, body.crc):
            if old and old.held:
                logger.warning("%s is under a hold, so it stays as it is.", store.url(name))
                return
            self._confirm_ownership()
            store.write(name, body, generation_of(old))

    def _extend(self, file: str, segments: list[_Segment]) -> None:
        """Sends only the new bytes, and composes them onto the end of the object."""
        if file not in self._continued_at:
            self._continued_at[file] = 0 if file in self._lengths else self._last_start(file)
        start = self._continued_at[file]
        name = f"{file}.{start:012d}" if start else file
        old = self._store.stat(name)
        size = start + (old.size if old else 0)
        missing = [s for s in segments if (s.offset or 0) + s.size > size]
        if not missing:
            return
        body, offset = self._body(missing), missing[0].offset or 0
        if offset == size and old is None:
            self._store.write(name, body, ABSENT)
        elif not (old and offset == size and self._try_to_append(old, body)):
            # Its beginning is deleted, torn, full or unchangeable, so this goes in a new file.
            self._replace(f"{file}.{offset:012d}", body)
            self._continued_at[file] = offset

    def _last_start(self, file: str) -> int:
        """Finds the offset at which an earlier job began the last part of `file`."""
        suffixes = (info.name[len(file) + 1 :] for info in self._store.list(f"{file}."))
        return max((int(suffix) for suffix in suffixes if _OFFSET.fullmatch(suffix)), default=0)

    def _try_to_append(self, old: ObjectInfo, body: Body) -> bool:
        if old.held or old.size >= self._size_limit:
            return False
        store, tail = self._store, None
        if self._may_consume is None:
            tail = write_by_consuming_append(store, names.TEMP + new_id(self._rng), body)
            self._may_consume = tail is not None
        tail = tail or store.write(names.TEMP + new_id(self._rng), body, ABSENT)
        try:
            # Unless they are consumed, soft delete and versioning bill a copy of both.
            store.compose(old.name, [old, tail], old.generation, consume=self._may_consume)
        except StoreError as error:
            if error.status not in (400, 403) or isinstance(error, Forbidden):
                raise
            store.delete(tail.name, tail.generation)
            return False
        if not self._may_consume:
            store.delete(tail.name, tail.generation)
        return True

    def _body(self, segments: list[_Segment]) -> Body:
        def read(segment: _Segment) -> Body:
            data = segment.data
            if data is None:
                return Body.of_file(self._path(segment), 0, segment.size, checked=False)
            return Body.of_bytes(data)

        bodies = [read(segment) for segment in segments]

        def chunks() -> Iterator[Chunk]:
            return itertools.chain.from_iterable(body.chunks() for body in bodies)

        return Body(sum(body.size for body in bodies), crc.crc32c_of_chunks(chunks()), chunks)

    def _path(self, segment: _Segment) -> Path:
        return self.folder / segment.file_name


class SideFileSender:
    """Between two sendings it calls `confirm_ownership`, so that a takeover is noticed soon."""

    def __init__(
        self, files: SideFiles, clock: Clock, confirm_ownership: Callable[[], None], health: Health
    ) -> None:
        self.put, self.append, self.take_on_what_was_left = files.put, files.append, files.load
        self._files = files
        self._clock = clock
        self._confirm_ownership = confirm_ownership
        self._health = health
        self._due = self._no_flush_until = -math.inf

    def send(self, limit: float = 0) -> None:
        """Sends them now, and waits up to `limit` for that."""
        self._wait_while(lambda: self._files.has_unsent, min(limit, _LONGEST_WAIT))

    def flush(self, name: str) -> None:
        """For code that reads back what it wrote. Slow flushes get a tenth of the time at most."""
        started = self._clock.monotonic()
        if started >= self._no_flush_until and not self._clock.hurried:
            self._wait_while(lambda: self._files.is_unsent(name), _FLUSH_LIMIT)
            waited = self._clock.monotonic() - started
            self._no_flush_until = started + (10 * waited if waited > _FREE_FLUSH_SECONDS else 0)

    def leave_the_rest_in_the_stage(self) -> None:
        if self._files.has_unsent:
            spooling = in_background(self._clock, "spool", self._files.spool)
            wait_until(self._clock, spooling.done, _LAST_SPOOL_LIMIT)
            logger.warning(
                "Some summaries are still in %s, for the next start.", self._files.folder
            )

    def run_sending(self) -> None:
        clock = self._clock
        while True:
            try:
                if wait_until(clock, self._is_due, _OWNER_CHECK_INTERVAL, clock.check):
                    self._due = clock.monotonic() + _SEND_INTERVAL
                    self._files.send()
                    clock.wake()
                else:
                    self._confirm_ownership()
            except (Cancelled, WriterConflictError):
                raise
            except (CheckpointError, OSError) as error:
                logger.warning("Summaries are not sent yet: %s. Will try again.", error)
                clock.sleep(_OWNER_CHECK_INTERVAL)

    def run_spooling(self) -> None:
        """Apart from the sending, since a disk can hang as well as a bucket."""
        for _ in ticks(self._clock, _SPOOL_INTERVAL):
            self._files.spool()

    def _is_due(self) -> bool:
        return self._clock.monotonic() >= self._due

    def _wait_while(self, is_unsent: Callable[[], bool], limit: float) -> None:
        def ask() -> None:
            if self._due > -math.inf:
                self._due = -math.inf
                self._clock.wake()

        def is_over() -> object:
            return not is_unsent() or self._health.failure

        ask()
        wait_until(self._clock, is_over, limit, self._clock.check, ask)
