"""A step that is being written to the stage."""

from __future__ import annotations

import dataclasses
import functools
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Callable, Sequence

from tfckpt_hooks.formats import bundle, crc, manifest, names
from tfckpt_hooks.formats.index import Index, serialize_index
from tfckpt_hooks.formats.manifest import MANIFEST, SaveAttempt, StagedCheckpoint, StagedFile
from tfckpt_hooks.formats.segments import SegmentId, joined_index
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.store import ObjectInfo, read_file_range


@dataclasses.dataclass(eq=False)
class PendingCheckpoint:
    """Takes a step's segments in any order, completes it for a commit, and seals it.

    `reserve` waits for room on the disk. `on_file` hears of each finished file, so that its
    upload can begin while later ones are still being written. `syncer` does the same for its sync,
    and must run its tasks in order.
    """

    save: SaveAttempt
    _segments: Sequence[SegmentId]
    disk: Disk
    reserve: Callable[[int], None]
    _on_file: Callable[[SaveAttempt, StagedFile], None]
    _syncer: ThreadPool

    def __post_init__(self) -> None:
        self._syncs: list[Future[None]] = []
        self._files: list[StagedFile] = []
        self._companions: list[StagedFile] = []
        self._indexes: dict[SegmentId, Index] = {}
        self._lock = threading.Lock()
        self._index = b""
        self.save = self.save._replace(index_name=manifest.EARLY_INDEX)
        self.disk.make_folder(self.save.folder, durably=False)

    def segment_path(self, segment: SegmentId) -> Path:
        return self.save.folder / segment.suffix(self._segments[-1].shard + 1)

    def has_segment(self, segment: SegmentId) -> bool:
        return segment in self._indexes

    def add_segment(self, segment: SegmentId, index: Index) -> None:
        """Takes the file at `segment_path`, or removes it if a host's copy came first.

        Its CRC comes from the index, so from memory.
        """
        path = self.segment_path(segment)
        with self._lock:
            if self._indexes.setdefault(segment, index) is not index:
                self.disk.remove(path)
                return
        (contents,) = index.by_shard()
        checksum = bundle.shard_crc(contents, functools.partial(read_file_range, path))
        self._add(StagedFile(path.name, bundle.shard_size(contents), checksum))

    def add_remote_segment(self, segment: SegmentId, index: Index, info: ObjectInfo) -> None:
        """Takes a segment that a host wrote under `save.parts`, already checked."""
        assert info.crc is not None
        suffix = self.segment_path(segment).name
        with self._lock:
            if not self.has_segment(segment):
                self._add(StagedFile(suffix, info.size, info.crc, info.name))
                self._indexes[segment] = index

    def add_companion(self, name: str, chunks: Sequence[bytes]) -> None:
        """Adds a file with a name of its own in `model_dir`. They are committed in this order."""
        self.disk.write(self.save.folder / name, chunks)
        file = StagedFile(name, sum(map(len, chunks)), crc.crc32c_of_chunks(chunks))
        self._companions.append(file)
        self._pass_on(file)

    def complete(
        self, run_id: str, meta_graph: bytes | None, is_finite: bool = True
    ) -> StagedCheckpoint:
        """Writes the last files, and waits for no sync. This process can then commit it."""
        if not is_finite:  # Before the index, from which a restart could make a manifest.
            self.disk.write(self.save.folder / manifest.NONFINITE, [])
        if meta_graph is not None:
            self._write(names.META, meta_graph)
        self._index = serialize_index(joined_index({s: self._indexes[s] for s in self._segments}))
        self._write(names.INDEX, self._index)
        return StagedCheckpoint(
            run_id, self.save, tuple(sorted(self._files)), tuple(self._companions), is_finite
        )

    def begin_sealing(self, staged: StagedCheckpoint) -> Future[None]:
        """Makes it outlast a kill or a power cut, in the background."""
        self._syncs.append(
            self._syncer.submit(functools.partial(self._seal, staged, self._syncs[:]))
        )
        return self._syncs[-1]

    def stop_syncing(self) -> None:
        for sync in self._syncs:
            sync.cancel()

    def _seal(self, staged: StagedCheckpoint, syncs: Sequence[Future[None]]) -> None:
        folder = self.save.folder
        for sync in syncs:
            sync.result()
        self.disk.sync(folder.parent)
        self.disk.sync(folder)  # So that an index proves the rest without a manifest.
        self.disk.write(folder / names.INDEX, [self._index])
        self.disk.sync(folder / names.INDEX)
        self.disk.replace_durably(folder / MANIFEST, manifest.serialize_manifest(staged))

    def _write(self, suffix: str, data: bytes) -> None:
        self.disk.write(self.save.path_of(suffix), [data])
        self._add(StagedFile(suffix, len(data), crc.crc32c(data)))

    def _add(self, file: StagedFile) -> None:
        self._files.append(file)
        self._pass_on(file)

    def _pass_on(self, file: StagedFile) -> None:
        self._on_file(self.save, file)
        if file.remote is None and file.suffix != names.INDEX:
            sync = functools.partial(self.disk.sync, self.save.folder / file.suffix)
            self._syncs.append(self._syncer.submit(sync))
