"""Answers every question about a run. Its store has no way to write."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Callable, NamedTuple, Sequence

from tfckpt_hooks.errors import NotFound, RetriesExhausted, SettingError, StoreError
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.formats.index import Index, ShardContents, check_index_size, parse_index
from tfckpt_hooks.formats.manifest import StagedFile
from tfckpt_hooks.formats.rereading import read_until_agreed
from tfckpt_hooks.formats.state import check_state_size, parse_state
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import (
    Checkpoint,
    Mark,
    Pins,
    StoredState,
    group_files,
    parse_mark,
)
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.run.owner import run_id_in
from tfckpt_hooks.run.small_objects import despite_races, read_checked, read_record
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, ReadableStore

_REMEMBERED_BYTES = 32 * 2**20  # Of records.
_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*://|[A-Za-z]:[\\/]|\\\\")


class StateTarget(NamedTuple):
    """The checkpoint that a state file names, as it was found."""

    path: str  # As TensorFlow is to restore it.
    is_here: bool
    checkpoint: Checkpoint | None
    verdict: Verdict


class RunReader:
    """Reads a run, and remembers its verdicts on files that have not changed.

    Without `open_folder` it looks in no other folder.
    """

    def __init__(
        self,
        store: ReadableStore,
        open_folder: Callable[[str], ReadableStore] | None = None,
        depth: int = integrity.CHECKSUMS,
    ) -> None:
        self.url, self.stat, self.crc_of = store.url, store.stat, store.crc_of
        self.objects, self.pages, self.read_chunks = store.list, store.pages, store.read_chunks
        self.now = store.now
        self._store = store
        self._open_folder = open_folder
        self._depth = depth
        self._records: dict[ObjectInfo | None, bytes] = {}
        self._record_bytes = 0
        self._verdicts: dict[str, tuple[Checkpoint, Verdict]] = {}

    def read_state(self, name: str = names.STATE) -> StoredState:
        def read() -> StoredState:
            info = self.stat(name)
            if info is None:
                return StoredState(None, None, "it is missing")
            try:
                check_state_size(info.size)
                data = read_checked(self._store, info)
                return StoredState(info, parse_state(data), None, not data[:1].isascii())
            except FormatError as error:
                return StoredState(info, None, str(error))

        return despite_races(read)  # A commit may replace it between the two requests.

    def read_record(self, info: ObjectInfo | None) -> bytes:
        """Reads one of our records, or recalls it if it has not changed."""
        data = self._records.get(info)
        if data is None:
            if self._record_bytes > _REMEMBERED_BYTES:
                self._records, self._record_bytes = {}, 0
            data = self._records[info] = read_record(self._store, info)
            self._record_bytes += len(data)
        return data

    def heartbeat(self) -> records.Heartbeat | None:
        """Reads the heartbeat, with the store's time in place of the job's, which may be off."""

        def read() -> records.Heartbeat | None:
            info = self.stat(names.STATUS)
            beat = records.parse_heartbeat(self.read_record(info))
            return beat._replace(time=info.updated) if info and beat else None

        return despite_races(read)

    def read_index(self, info: ObjectInfo) -> Index:
        check_index_size(info.size)
        return read_until_agreed(lambda seen: parse_index(seen.note(self._store.read_all(info))))

    def run_id(self) -> str:
        """Returns the run's id, or "" if no record tells it."""
        return despite_races(lambda: run_id_in(self._store, self.stat(names.OWNER)))

    def pins(self) -> Pins:
        return Pins(info.name[len(names.PINS) :] for info in self.objects(names.PINS))

    def marks(self) -> set[Mark]:
        return set(filter(None, (parse_mark(info.name) for info in self.objects(names.PARTS))))

    def checkpoints(self, basename: str) -> list[Checkpoint]:
        found = group_files(self.objects(f"{basename}-", False))
        return [one for one in found if one.is_step_of(basename)]

    def whole(self, basename: str) -> list[Checkpoint]:
        """Returns the family's checkpoints that have all their files, listed or not."""
        return [one for one in self.checkpoints(basename) if one.has_all_files]

    def find(self, prefix: str) -> Checkpoint | None:
        found = group_files(self.objects(prefix, False), prefix)
        return next((checkpoint for checkpoint in found if checkpoint.prefix == prefix), None)

    def files_of(self, prefix: str) -> dict[str, ObjectInfo]:
        """Returns a checkpoint's files by suffix. Of one in the V1 format that is only `.meta`."""
        found = group_files(self.objects(f"{prefix}.", False))
        return next((checkpoint.files for checkpoint in found if checkpoint.prefix == prefix), {})

    def matches(self, info: ObjectInfo | None, file: StagedFile) -> bool:
        """Tells whether the object has that file's size and CRC."""
        return info is not None and (info.size, self.crc_of(info)) == (file.size, file.crc)

    def find_shard_damage(self, shard: ObjectInfo, contents: ShardContents) -> str | None:
        return integrity.find_shard_damage(self._store, shard, contents)

    def is_tensorflows(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(NotFound):
            return integrity.is_tensorflows(self._store, checkpoint)
        return False

    def examine(
        self,
        checkpoint: Checkpoint,
        read_step: bool = True,
        pool: ThreadPool | None = None,
        bytes_read: Progress | None = None,
    ) -> Verdict:
        """Judges a checkpoint's bytes, to this reader's depth."""
        known, verdict = self._verdicts.get(checkpoint.prefix, (None, None))
        if verdict is None or known != checkpoint:
            verdict = integrity.examine(
                self._store, checkpoint, self._depth, read_step, pool, bytes_read
            )
            self._verdicts[checkpoint.prefix] = checkpoint, verdict
        return verdict

    def path_of(self, latest: str) -> str:
        return latest if _ABSOLUTE.match(latest) else self.url(latest)

    def other_folder(self, latest: str) -> str | None:
        """Returns the folder that a state file's path leads to, or None if it is this one."""
        folder, root = names.split_path(self.path_of(latest))[0], self.url("")
        if "://" in root or "://" in folder:
            same = re.sub(r"/(\./)+", "/", folder).rstrip("/") == root.rstrip("/")
        else:
            same = "\0" not in folder and os.path.realpath(folder) == os.path.realpath(root)
        return None if same else folder

    def locate(self, latest: str, known: Sequence[Checkpoint]) -> StateTarget:
        """Finds and judges the checkpoint at a state file's path.

        Runs get copied, so a path to another folder means the files here of that name. But not if
        it leads to other weights, which TensorFlow would load.
        """
        prefix, folder = names.prefix_of(latest), self.other_folder(latest)
        own = next((one for one in known if one.prefix == prefix), None) or self.find(prefix)
        verdict = self.examine(own) if own else Verdict([f"{prefix} is not there"])
        here = StateTarget(self.url(prefix), True, own, verdict)
        downloaded = own and folder and "://" in folder and "://" not in here.path
        if folder is None or downloaded:
            return here
        there = self._look_into(folder, prefix, self.path_of(latest), must_know=bool(own))
        same = verdict.may_load and verdict.index_crc == (there.verdict.index_crc or -1)
        loads_there = there.checkpoint and there.verdict.may_load
        return here if own and (same or not loads_there) else there

    def _look_into(self, folder: str, prefix: str, path: str, must_know: bool) -> StateTarget:
        absent = StateTarget(path, False, None, Verdict([f"{path} is not there"]))
        unseen = absent._replace(verdict=Verdict([], f"{path} cannot be checked from here"))
        if not folder.startswith("/") and "://" not in folder:  # A drive of Windows.
            return absent
        if self._open_folder is None:
            return unseen
        try:
            with contextlib.closing(self._open_folder(folder)) as store:
                other = RunReader(store, depth=integrity.SIZES)
                found = other.find(prefix)
                return StateTarget(path, False, found, other.examine(found)) if found else absent
        except NotFound:
            return absent
        except (SettingError, StoreError) as error:  # Workers read with an identity of their own.
            if must_know and isinstance(error, RetriesExhausted):
                raise
            return unseen


def reader_of(connection: Connection, depth: int = integrity.CHECKSUMS) -> RunReader:
    return RunReader(connection.store, connection.open_folder, depth)


def is_whole(connection: Connection, path: str) -> bool:
    """Tells whether our own client finds a checkpoint with all its files there."""
    folder, prefix = names.split_path(path)
    with connection.patient_store(folder) as store:
        checkpoint = RunReader(store).find(prefix)
        return bool(checkpoint and checkpoint.has_all_files)
