"""Brings files from another run: downloaded into a folder, or copied on the server."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Sequence

from tfckpt_hooks.errors import CheckpointError, NotFound
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint, StagedFile
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, ReadableStore, Store, delete_all, generation_of
from tfckpt_hooks.transfer import download
from tfckpt_hooks.transfer.scan import ByteRange

_JOURNAL = "journal"
# A job's parts have other names: those of a byte range, or of a worker's shard.
_OUR_PART = re.compile(
    rf"({re.escape(names.PARTS)}-?[0-9]+-\w+/)({_JOURNAL}|index|meta|data-[0-9]+-of-[0-9]+)"
)


class Pull:
    activity = "Downloading"

    def __init__(self, source: Connection, destination: Connection) -> None:
        self.total = Progress(source.clock)
        self._source, self._store, self._pool = source.store, destination.store, destination.pool
        self._root = Path(destination.location.path)
        self._downloader = download.Downloader(source.store, source.pool, self.total)

    def require_room(self, checkpoints: Sequence[StagedCheckpoint]) -> None:
        _discard_abandoned(self._store, self._pool, checkpoints)
        places = [
            (c.save.parts, f"{c.save.prefix}.", f.suffix) for c in checkpoints for f in c.files
        ]
        begun = (self._root / (stem + suffix) for *stems, suffix in places for stem in stems)
        download.require_room(self._root, sum(one.size for one in checkpoints), begun)

    def finish(self, save: SaveAttempt, files: Sequence[StagedFile]) -> dict[str, list[ObjectInfo]]:
        folder, ranges = self._root / save.parts, []
        for file in files:
            info = _original(self._source, save, file)
            path = folder / file.suffix
            ranges.append(ByteRange("A file", info, 0, file.size, file.crc, path))
        self._downloader.fetch(ranges, folder / _JOURNAL)
        found = {info.name: info for info in self._store.list(save.parts)}
        return {f.suffix: [found[save.parts + f.suffix]._replace(crc=f.crc)] for f in files}


class ServerCopy:
    activity = "Copying"

    def __init__(self, source: Connection, destination: Connection) -> None:
        self.total = Progress(source.clock)
        self._source, self._store, self._pool = source.store, destination.store, destination.pool

    def require_room(self, checkpoints: Sequence[StagedCheckpoint]) -> None:
        _discard_abandoned(self._store, self._pool, checkpoints)  # A bucket has no limit.

    def finish(self, save: SaveAttempt, files: Sequence[StagedFile]) -> dict[str, list[ObjectInfo]]:
        copies = self._pool.run_all(functools.partial(self._copy, save, file) for file in files)
        return {file.suffix: [info] for file, info in zip(files, copies)}

    def _copy(self, save: SaveAttempt, file: StagedFile) -> ObjectInfo:
        name = save.parts + file.suffix
        info = self._store.stat(name)
        if info is None or (info.size, info.crc) != (file.size, file.crc):
            original = _original(self._source, save, file)
            url = self._source.url(original.name)
            info = self._store.copy_from(name, url, original, generation_of(info))
        if (info.size, self._store.crc_of(info)) != (file.size, file.crc):
            raise NotFound(f"{self._store.url(name)} does not match its original")
        self.total.advance(file.size)
        return info


def _discard_abandoned(store: Store, pool: ThreadPool, wanted: Sequence[StagedCheckpoint]) -> None:
    """Deletes what an interrupted pull or copy brought of checkpoints that this one leaves out."""
    kept = {checkpoint.save.parts for checkpoint in wanted}
    parts = ((info, _OUR_PART.fullmatch(info.name)) for info in store.list(names.PARTS))
    delete_all(store, pool, [info for info, match in parts if match and match[1] not in kept])


def _original(source: ReadableStore, save: SaveAttempt, file: StagedFile) -> ObjectInfo:
    name = f"{save.prefix}.{file.suffix}"
    info = source.listed(name)
    if info is None or info.size != file.size or info.crc not in (None, file.crc):
        raise CheckpointError(
            f"{source.url(name)} was deleted or replaced while it was being copied. Try again, "
            "and first keep the checkpoint that you want with `tfckpt pin`."
        )
    return info
