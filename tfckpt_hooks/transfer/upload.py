"""Sends staged files to the bucket as parts.

A part is named for the byte range it holds, so a restart can tell from a listing what is up
already, whether that is a part or several joined into one.

Parts go without a checksum, which would take a second pass over every byte. The bucket reports each
one's CRC, and together these must make the file's, which is known from the index. Only if they do
not is the file read again, to find the parts to replace.
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
import sys
import threading
from concurrent.futures import Future
from typing import Callable, Iterable, Iterator, Mapping, Protocol, Sequence

from tfckpt_hooks.errors import NotFound, SourceError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import crc
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint, StagedFile
from tfckpt_hooks.formats.segments import by_final_file
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.store import (
    MAX_COMPOSE_SOURCES,
    Body,
    Chunk,
    ObjectInfo,
    Store,
    generation_of,
)

_PART = re.compile(r"(.+)\.([0-9]+)-([0-9]+)")


class Superseded(Exception):
    """The upload gives way to a newer step's. The parts that are up stay for later."""


class _Upload:
    def __init__(self, clock: Clock) -> None:
        self.progress = Progress(clock)
        self.gives_way: Callable[[], bool] = bool
        self.parts: dict[str, list[Future[ObjectInfo]]] = {}


class Transfer(Protocol):
    """Brings a checkpoint's files among the parts of a run, for its commit."""

    activity: str
    total: Progress

    def require_room(self, checkpoints: Sequence[StagedCheckpoint]) -> None: ...

    def finish(
        self, save: SaveAttempt, files: Sequence[StagedFile]
    ) -> dict[str, list[ObjectInfo]]: ...


class Uploader:
    """Uploads saves. `total` counts the bytes of all that are up, and `current` the latest's."""

    activity = "Uploading"

    def __init__(self, store: Store, pool: ThreadPool, clock: Clock) -> None:
        self._store = store
        self._pool = pool
        self._clock = clock
        # A folder copies the bytes that it joins, so it joins any number of parts in one go.
        self._most_sources = MAX_COMPOSE_SOURCES if "://" in store.url("") else sys.maxsize
        self._lock = threading.Lock()
        self._transfers: dict[str, _Upload] = {}
        self.total, self.current = Progress(clock), Progress(clock)

    def require_room(self, checkpoints: Sequence[StagedCheckpoint]) -> None:
        """Does nothing. A bucket has no limit, and a folder's disk says when it is full."""

    def last_sign(self) -> float:
        return self.current.last_sign

    def start(self, save: SaveAttempt, file: StagedFile) -> None:
        """Begins to upload a file of a step that is not sealed yet."""
        if file.remote is None:
            self._transfer(save).parts[file.suffix] = self._submit(save, file, {})

    def finish(self, save: SaveAttempt, files: Sequence[StagedFile]) -> dict[str, list[ObjectInfo]]:
        """Returns each final file's objects, checked against its CRC, for one compose to join."""
        transfer = self._transfer(save)
        started, transfer.parts = transfer.parts, {}
        unstarted = [file for file in files if file.suffix not in started]
        present = {info.name: info for info in self._store.list(save.parts)} if unstarted else {}
        for file in unstarted:
            started[file.suffix] = self._submit(save, file, present)
        try:
            return {
                file.suffix: self._collect(save, segments, started, present)
                for file, segments in by_final_file(files).items()
            }
        finally:
            for part in itertools.chain.from_iterable(started.values()):
                part.cancel()

    def give_way(self, save: SaveAttempt, when: Callable[[], bool]) -> None:
        """Has the save's upload raise Superseded as soon as `when()` is true."""
        self._transfer(save).gives_way = when

    def forget(self, save: SaveAttempt) -> None:
        with self._lock:
            transfer = self._transfers.pop(save.id, None)
        if transfer:
            transfer.gives_way = lambda: True
            for part in itertools.chain.from_iterable(transfer.parts.values()):
                part.cancel()

    def _transfer(self, save: SaveAttempt) -> _Upload:
        with self._lock:
            transfer = self._transfers.setdefault(save.id, _Upload(self._clock))
            self.current = transfer.progress
            return transfer

    def _submit(
        self, save: SaveAttempt, file: StagedFile, present: dict[str, ObjectInfo]
    ) -> list[Future[ObjectInfo]]:
        if file.remote is not None:
            return [self._pool.submit(functools.partial(self._find, file.remote))]
        transfer = self._transfer(save)
        return [
            self._pool.submit(functools.partial(self._send, save, file, span, present, transfer))
            for span in _spans(save, file, present)
        ]

    def _find(self, name: str) -> ObjectInfo:
        info = self._store.stat(name)
        if info is None:
            raise NotFound(f"{self._store.url(name)} was deleted before its commit")
        return info

    def _send(
        self,
        save: SaveAttempt,
        file: StagedFile,
        span: tuple[int, int],
        present: dict[str, ObjectInfo],
        transfer: _Upload,
    ) -> ObjectInfo:
        name = f"{save.parts}{file.suffix}.{span[0]}-{span[1]}"
        body = Body.of_file(save.path_of(file.suffix), *span, checked=False)

        def while_wanted() -> Iterator[Chunk]:
            for chunk in body.chunks():
                if transfer.gives_way():
                    raise Superseded
                yield chunk

        info = present.get(name)
        if info is None or info.size != body.size:
            part = body._replace(chunks=while_wanted, bulk=True, progress=transfer.progress)
            info = self._store.write(name, part, generation_of(info))
        transfer.progress.advance(body.size)
        self.total.advance(body.size)
        return info._replace(crc=self._store.crc_of(info))

    def _replace_damaged(
        self, save: SaveAttempt, file: StagedFile, parts: list[ObjectInfo]
    ) -> list[ObjectInfo]:
        if file.remote is not None:
            raise SourceError(f"{self._store.url(file.remote)} has changed since it was written")
        path, progress = save.path_of(file.suffix), self._transfer(save).progress

        def read(part: ObjectInfo, end: int) -> Body:
            progress.advance(0)
            return Body.of_file(path, end - part.size, end)._replace(bulk=True, progress=progress)

        def replace(part: ObjectInfo, body: Body) -> ObjectInfo:
            sound = part.crc == body.crc
            return part if sound else self._store.write(part.name, body, part.generation)

        bodies = list(map(read, parts, itertools.accumulate(part.size for part in parts)))
        if crc.concatenate((body.crc or 0, body.size) for body in bodies) != file.crc:
            raise SourceError(f"{path} has changed since it was written. Check the disk")
        logger.warning(
            "step %d: %s was damaged on its way to the bucket. Sending the bad parts again.",
            save.step,
            file.suffix,
        )
        return self._pool.run_all(functools.partial(replace, *p) for p in zip(parts, bodies))

    def _collect(
        self,
        save: SaveAttempt,
        segments: list[StagedFile],
        started: dict[str, list[Future[ObjectInfo]]],
        present: dict[str, ObjectInfo],
    ) -> list[ObjectInfo]:
        """Joins the earliest parts while later ones go up, until one compose can take the rest."""
        join = functools.partial(compose_all, self._store, self._pool, present=present)
        later = sum(len(started[segment.suffix]) for segment in segments)
        sources: list[ObjectInfo] = []
        for segment in segments:
            parts = self._pool.results(started[segment.suffix])
            if crc.concatenate((self._store.crc_of(p), p.size) for p in parts) != segment.crc:
                parts = self._replace_damaged(save, segment, parts)
            later -= len(parts)
            room = max(1, self._most_sources - len(sources) - later)
            sources += join(save.parts + segment.suffix, parts, room)
        # Not consumed, since a restart looks for a host's segment under its own name.
        stem = f"{save.parts}{segments[0].suffix}.joined"
        return join(stem, sources, self._most_sources, consume=False)


def compose_all(
    store: Store,
    pool: ThreadPool,
    stem: str,
    parts: list[ObjectInfo],
    most: int,
    present: Mapping[str, ObjectInfo],
    consume: bool = True,
) -> list[ObjectInfo]:
    """Joins neighbouring parts until at most `most` are left, named for `stem` and their ranges.

    `present` has the objects that may be in the way.
    """

    def compose(start: int, group: list[ObjectInfo]) -> ObjectInfo:
        if len(group) == 1:
            return group[0]
        name = f"{stem}.{start}-{start + sum(part.size for part in group)}"
        return store.compose(name, group, generation_of(present.get(name)), consume)

    while len(parts) > most:
        starts = [0, *itertools.accumulate(part.size for part in parts)]
        tasks = [
            functools.partial(compose, starts[at], parts[at : at + MAX_COMPOSE_SOURCES])
            for at in range(0, len(parts), MAX_COMPOSE_SOURCES)
        ]
        # In the pool, a lone one would wait behind all the parts that are queued.
        parts = pool.run_all(tasks) if len(tasks) > 1 else [tasks[0]()]
    return parts


def _spans(save: SaveAttempt, file: StagedFile, present: Iterable[str]) -> list[tuple[int, int]]:
    """Covers the file with the longest ranges that are up already, and new parts between."""
    reach: dict[int, int] = collections.defaultdict(int)
    for match in filter(None, map(_PART.fullmatch, present)):
        if match[1] == save.parts + file.suffix:
            reach[int(match[2])] = max(reach[int(match[2])], int(match[3]))
    spans, start = [], 0
    while start < file.size:
        end = min(max(reach[start], start + save.part_size), file.size)
        spans.append((start, end))
        start = end
    return spans or [(0, 0)]
