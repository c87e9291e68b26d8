"""The one way in which growing files, such as event files, reach a store."""

from __future__ import annotations

import functools
import itertools
import re
import threading
from pathlib import Path
from typing import Callable

from tfckpt_hooks.events import logger
from tfckpt_hooks.publish.spool import Segment, Spool
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.storage.appending import extend_by_rewriting
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, Store, generation_of

_OFFSET = re.compile(r"[0-9]{12}")


class Appender:
    """Takes bytes at once from any thread, and holds them until `send_to` has stored them.

    A sending that fails can be repeated, and stores no byte twice. A file whose object cannot be
    extended goes on in `NAME.OFFSET`. `folder` names the destination in warnings.
    """

    def __init__(
        self,
        folder: str,
        memory_limit: int = 2**28,
        spool: Spool | None = None,
        extend: Callable[[Store, ObjectInfo, Body], bool] = extend_by_rewriting,
        before_replacing: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder = folder
        self._memory_limit = memory_limit
        self._spool = spool
        self._extend = extend
        self._before_replacing = before_replacing
        self._memory_lock = threading.Lock()
        self._disk_lock = threading.Lock()  # Apart, so that `append` never waits for the disk.
        self._segments: list[Segment] = []
        self._tails: dict[str, bytearray] = {}  # What is in no segment yet.
        self._lengths: dict[str, int] = {}
        self._continued_at: dict[str, int] = {}
        self._dropping = False

    @property
    def has_unsent(self) -> bool:
        with self._memory_lock:
            return bool(self._segments or self._tails)

    def is_unsent(self, name: str) -> bool:
        with self._memory_lock:
            return name in self._tails or any(segment.name == name for segment in self._segments)

    def load(self) -> None:
        """Takes on what an earlier job left in the spool."""
        self._segments[:0] = self._spool.load() if self._spool else []

    def put(self, name: str, data: bytes) -> None:
        """Replaces the whole file."""
        with self._memory_lock:
            self._segments.append(Segment(name, None, len(data), data))

    def append(self, name: str, data: bytes) -> None:
        """Adds `data` to the file, or drops all of it while too much waits in memory."""
        if not self._dropping:
            with self._memory_lock:
                self._tails.setdefault(name, bytearray()).extend(data)

    def spool(self) -> None:
        """Moves what waits in memory to the spool, and holds the rest to the memory limit."""
        with self._disk_lock:
            waiting = [s for s in self._seal() if isinstance(s.content, bytes)]
            while waiting and self._spool and self._spool.take(waiting[0]):
                waiting.pop(0)
        is_full = sum(segment.size for segment in waiting) > self._memory_limit
        if is_full and not self._dropping:
            logger.warning("Summaries for %s are being dropped: too many wait.", self._folder)
        self._dropping = is_full

    def send_to(self, store: Store) -> None:
        gone = [s for s in self._seal() if isinstance(s.content, Path) and not s.content.exists()]
        if gone:
            logger.warning("Some summaries are lost: they were deleted from the stage.")
            self._forget(gone)
        by_name = sorted(self._seal(), key=lambda segment: segment.name)
        for name, group in itertools.groupby(by_name, key=lambda segment: segment.name):
            segments = list(group)
            if segments[0].offset is None:
                despite_races(functools.partial(self._replace, store, name, segments[-1].body()))
            else:
                despite_races(functools.partial(self._send_missing, store, name, segments))
            self._forget(segments)

    def _seal(self) -> list[Segment]:
        """Turns the tails into segments, and returns all segments."""
        with self._memory_lock:
            for name, tail in self._tails.items():
                offset = self._lengths.get(name, 0)
                self._segments.append(Segment(name, offset, len(tail), bytes(tail)))
                self._lengths[name] = offset + len(tail)
            self._tails.clear()
            return list(self._segments)

    def _forget(self, segments: list[Segment]) -> None:
        with self._disk_lock:
            for segment in segments:
                if self._spool:
                    self._spool.release(segment)
                with self._memory_lock:
                    self._segments.remove(segment)

    def _replace(self, store: Store, name: str, body: Body) -> None:
        old = store.stat(name)
        if old and (old.size, store.crc_of(old)) == (body.size, body.crc):
            return
        if old and old.held:
            logger.warning("%s is under a hold, so it stays as it is.", store.url(name))
        else:
            self._before_replacing()
            store.write(name, body, generation_of(old))

    def _send_missing(self, store: Store, file: str, segments: list[Segment]) -> None:
        """Adds to the file's last object those of the segments that it lacks."""
        if file not in self._continued_at:
            self._continued_at[file] = 0 if file in self._lengths else _last_start(store, file)
        start = self._continued_at[file]
        name = f"{file}.{start:012d}" if start else file
        old = store.stat(name)
        size = start + (old.size if old else 0)
        missing = [s for s in segments if (s.offset or 0) + s.size > size]
        if not missing:
            return
        body, offset = Body.joining([s.body() for s in missing]), missing[0].offset or 0
        if offset == size and old is None:
            store.write(name, body, ABSENT)
        elif not (old and offset == size and not old.held and self._extend(store, old, body)):
            # Its beginning is deleted, torn, full or unchangeable, so this goes in a new file.
            self._replace(store, f"{file}.{offset:012d}", body)
            self._continued_at[file] = offset


def _last_start(store: Store, file: str) -> int:
    """Finds the offset at which an earlier job began the last part of `file`."""
    suffixes = (info.name[len(file) + 1 :] for info in store.list(f"{file}."))
    return max((int(suffix) for suffix in suffixes if _OFFSET.fullmatch(suffix)), default=0)
