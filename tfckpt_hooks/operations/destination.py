"""Adds an export's files to a folder, here or in a bucket, and never replaces one.

The files are made in a work folder that is named after the destination. So the next export to the
same place finds what a killed one left, uses what it can, and removes the rest.
"""

from __future__ import annotations

import abc
import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Collection, Iterator, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, PreconditionFailed
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedFile
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import OnProgress
from tfckpt_hooks.policy.pacing import part_size
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk, sync_path
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.storage.store import ABSENT, CHUNK_BYTES, Body, ObjectInfo, Store, delete_all
from tfckpt_hooks.transfer.download import JOURNAL, remove_abandoned
from tfckpt_hooks.transfer.upload import Uploader

_MARKS = ".placing/"


class Refused(CheckpointError):
    """The export cannot succeed, however often it is tried."""


class Taken(Refused):
    """Another file has a name that the export needs."""

    def __str__(self) -> str:
        return f"{self.args[0]} holds something else, and stays. Export to another place."


class NewFile(NamedTuple):
    name: str
    size: int
    crc: int | None  # None until the file is made, if that is the only way to know.
    useless_without: str | None = None  # A later file. If that never comes, this one goes.


@contextlib.contextmanager
def open_destination(
    connection: Connection, folder: str, name: str, progress: OnProgress
) -> Iterator[Destination]:
    """Opens `folder` for the one file `name`, or if that is empty, for a folder's worth."""
    with connection.patient_store(folder) as store:
        hidden = f".{_digest(name)}.partial/"
        destination: Destination
        if parse_location(folder).bucket:
            destination = _Bucket(store, hidden, connection, progress)
        else:
            destination = _Folder(store, hidden, Path(folder, hidden))
        with destination.working():
            yield destination


class Destination(abc.ABC):
    """Gives final names, in `place`, to the files that an export has made in `work`."""

    def __init__(self, store: Store, hidden: str, work: Path) -> None:
        self.work, self.journal = work, work / JOURNAL
        self._store = store
        self._hidden = hidden  # The folder at the destination for what is not finished.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Locks the work folder against other exports. After a failure the work stays."""
        if self.work.is_symlink():
            raise Taken(self.work)
        self.work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.work)
        if not lock.try_acquire():
            raise CheckpointError(f"Another process is exporting to {self._store.url('')}.")
        try:
            self._remove_useless_files()
            yield
            self._clear()
        except Refused:
            self._clear()  # No later export would come for it.
            raise
        finally:
            with contextlib.suppress(OSError):  # It is not empty.
                self.work.rmdir()
            lock.release()

    def has(self, name: str) -> bool:
        return self._store.listed(name) is not None or os.path.lexists(self._store.url(name))

    def has_same(self, file: NewFile) -> bool:
        """Tells whether that very file is there already. Raises if another has its name."""
        if not self.has(file.name):
            return False
        info = self._store.listed(file.name)
        if info and info.size == file.size and file.crc is None:
            return False
        if info and info.size == file.size and self._store.crc_of(info) == file.crc:
            return True
        raise Taken(self._store.url(file.name))

    def keep_only(self, names: Collection[str]) -> None:
        """Removes an earlier export's work, but for the files with those names."""
        earlier = set(os.listdir(self.work))
        kept = earlier.intersection(names)
        for name in earlier - kept - ({JOURNAL} if kept else set()):
            Disk().remove(self.work / name)

    def place(self, files: Sequence[NewFile]) -> None:
        """Gives the files their names, in order, if none of the names is taken."""
        missing = [file for file in files if not self.has_same(file)]
        self._prepare(missing)
        for file in missing:
            if file.useless_without:
                self._mark(f"{self._hidden}{_MARKS}{file.crc}/{file.name}/{file.useless_without}")
            self._add(file)

    def _remove_useless_files(self) -> None:
        for mark in list(self._store.list(self._hidden + _MARKS)):
            checksum, name, needed = mark.name.split("/")[-3:]
            info = None if self.has(needed) else self._store.listed(name)
            if info and str(self._store.crc_of(info)) == checksum:
                self._delete(info)
            self._delete(mark)

    def _clear(self) -> None:
        self.keep_only(())

    @abc.abstractmethod
    def _prepare(self, files: Sequence[NewFile]) -> None:
        """Does the slow part of `_add` for all the files."""

    @abc.abstractmethod
    def _add(self, file: NewFile) -> None: ...

    @abc.abstractmethod
    def _mark(self, name: str) -> None:
        """Makes an empty file."""

    @abc.abstractmethod
    def _delete(self, info: ObjectInfo) -> None: ...


class _Folder(Destination):
    """Places files in a folder by renaming them, since a store would leave its lock file there."""

    def _prepare(self, files: Sequence[NewFile]) -> None:
        for file in files:
            sync_path(self.work / file.name)

    def _add(self, file: NewFile) -> None:
        if not self.has_same(file):
            os.rename(self.work / file.name, self._store.url(file.name))
            sync_path(self.work.parent)

    def _mark(self, name: str) -> None:
        path = Path(self._store.url(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _delete(self, info: ObjectInfo) -> None:
        os.unlink(self._store.url(info.name))


class _Upload(SaveAttempt):
    """An upload with its parts under `prefix`, where no job takes them for garbage."""

    @property
    def parts(self) -> str:
        return f"{self.prefix}{self.id}/"


class _Bucket(Destination):
    """Uploads the files from a work folder among this machine's temporary files."""

    def __init__(
        self, store: Store, hidden: str, connection: Connection, progress: OnProgress
    ) -> None:
        super().__init__(store, hidden, _temporary_folder() / _digest(store.url(hidden)))
        self._connection = connection
        self._progress = progress
        self._parts: dict[str, list[ObjectInfo]] = {}

    def _prepare(self, files: Sequence[NewFile]) -> None:
        connection, large = self._connection, [file for file in files if file.size > CHUNK_BYTES]
        size = sum(file.size for file in large)
        uploader = Uploader(self._store, connection.pool, connection.clock)
        with reporting(connection.clock, self._progress, "Uploading", size, counted=uploader.total):
            for name, size, checksum, _ in large:
                assert checksum is not None
                each = part_size(size, connection.pacer.max_concurrency)
                upload = _Upload(self._hidden, 0, f"{size}-{checksum}", 0, each, self.work)
                self._parts.update(uploader.finish(upload, [StagedFile(name, size, checksum)]))

    def _add(self, file: NewFile) -> None:
        try:
            if file.name in self._parts:
                self._store.compose(file.name, self._parts[file.name], ABSENT, consume=True)
            else:
                body = Body.of_file(self.work / file.name, 0, file.size, checked=False)
                self._store.write(file.name, body._replace(crc=file.crc), ABSENT)
        except PreconditionFailed as error:
            raise Taken(self._store.url(file.name)) from error

    def _mark(self, name: str) -> None:
        self._store.write(name, Body.of_bytes(b""), ABSENT)

    def _delete(self, info: ObjectInfo) -> None:
        self._store.delete(info.name, info.generation)

    def _clear(self) -> None:
        delete_all(self._store, self._connection.pool, self._store.list(self._hidden))
        self._store.remove_empty_folders(self._hidden[:-1])
        super()._clear()
        # Nobody looks here, so what exports to other places gave up on goes too.
        remove_abandoned(self.work.parent.iterdir())


def _temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"tfckpt-export-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise CheckpointError(f"{folder} is not yours. Set TMPDIR to a folder of your own.")
    return folder


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
