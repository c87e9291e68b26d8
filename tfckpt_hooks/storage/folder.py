"""A store in a local or mounted folder."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
import time
import uuid
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from tfckpt_hooks.errors import NotFound, PreconditionFailed, StoreError, TransientError
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import wait_until
from tfckpt_hooks.storage.disk import sync_path
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.storage.store import Body, Chunk, ObjectInfo, Page, Store, generation_of

_LOCK = names.OURS + "lock"
_LOCK_WAIT = 5.0
_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_PERMANENT = {
    errno.EACCES,
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}


class FolderStore(Store):
    """Files are written aside, synced, and renamed into place under a lock."""

    def __init__(self, root: Path, clock: Clock) -> None:
        self._root = root
        self._clock = clock

    def url(self, name: str) -> str:
        return os.path.join(self._root, name)

    def now(self) -> float:
        """Reads the file system's clock off a new file. A mounted folder's may not be ours."""
        try:
            with tempfile.TemporaryFile(dir=self._root, prefix=".tfckpt-") as file:
                return _fine_time_ns(os.fstat(file.fileno())) / 1e9
        except OSError:  # Nothing can be written there, so its clock cannot be read.
            return time.time()

    def stat(self, name: str) -> ObjectInfo | None:
        with self._errors("read", name):
            while True:
                info = self._describe(name)
                with contextlib.suppress(NotFound):  # Replaced while it was being read.
                    return info._replace(crc=self.crc_of(info)) if info else None

    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        page = Page([], [], None)
        with self._errors("list", prefix):
            self._scan(prefix, recursive, page)
        return Page(sorted(page.objects), sorted(page.folders), None)

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        with self._errors("read", info.name):
            with contextlib.suppress(FileNotFoundError), open(self._root / info.name, "rb") as file:
                if _generation(os.fstat(file.fileno())) == info.generation:
                    file.seek(start)
                    return file.read(max(0, min(end, info.size) - start))
            raise self._gone(info)

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        with self._errors("write", name), self._spool(body.chunks()) as (spool, written_crc):
            if body.crc not in (None, written_crc):
                raise TransientError(f"{self.url(name)}: the bytes written fail their checksum")
            with self._locked():
                return self._install(spool, name, if_generation, written_crc)

    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        with self._errors("write", name):
            if len(sources) == 1 and (consume or sources[0].name == name):
                return self._rename(sources[0], name, if_generation)
            if consume and [s.name == name for s in sources] == [True, False]:
                return self._append(sources[0], sources[1], if_generation)
            chunks = (c for s in sources for c in self.read_chunks(s, 0, s.size))
            with self._spool(chunks) as (spool, written_crc), self._locked():
                self._require(sources)
                if written_crc != crc.concatenate((self.crc_of(s), s.size) for s in sources):
                    raise NotFound(f"the parts of {self.url(name)} read differently each time")
                info = self._install(spool, name, if_generation, written_crc)
                for consumed in {source.name for source in sources if consume} - {name}:
                    self._unlink(consumed)
                return info

    def delete(self, name: str, if_generation: int) -> None:
        with self._errors("delete", name), self._locked():
            if self._describe(name):
                self._expect(name, if_generation)
                self._unlink(name)

    def _rename(self, source: ObjectInfo, name: str, if_generation: int) -> ObjectInfo:
        source_crc = self.crc_of(source)
        with self._locked():
            self._require([source])
            info = self._install(self._root / source.name, name, if_generation, source_crc)
            self._prune(source.name)
            return info

    def _append(self, first: ObjectInfo, tail: ObjectInfo, if_generation: int) -> ObjectInfo:
        """Appends in place, since TensorBoard keeps a file open, and would miss a new one."""
        joined_crc = crc.concatenate((self.crc_of(source), source.size) for source in (first, tail))
        with self._locked():
            self._expect(first.name, if_generation)
            self._require([first, tail])
            path = self._root / first.name
            try:
                with open(path, "ab") as file:
                    file.writelines(self.read_chunks(tail, 0, tail.size))
                sync_path(path)
            except OSError:
                os.truncate(path, first.size)
                raise
            self._unlink(tail.name)
            status = path.stat()
        size, updated = status.st_size, status.st_mtime
        return ObjectInfo(first.name, size, _generation(status), joined_crc, updated)

    def _scan(self, prefix: str, recursive: bool, page: Page) -> None:
        folder, slash, start = prefix.rpartition("/")
        try:
            children = os.listdir(self._root / folder)
        except _NOT_THERE:
            return
        for name in (folder + slash + child for child in children if child.startswith(start)):
            info = self._describe(name)
            if info and name != _LOCK:
                page.objects.append(info)
            elif os.path.isdir(self.url(name)):
                if not recursive:
                    page.folders.append(name + "/")
                elif not os.path.islink(self.url(name)):
                    self._scan(name + "/", recursive, page)

    def _describe(self, name: str) -> ObjectInfo | None:
        try:
            status = os.stat(self.url(name))
        except OSError as error:
            if isinstance(error, _NOT_THERE) or error.errno == errno.ELOOP:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        return ObjectInfo(name, status.st_size, _generation(status), None, status.st_mtime)

    def _expect(self, name: str, generation: int) -> None:
        if generation_of(self._describe(name)) != generation:
            raise PreconditionFailed(f"{self.url(name)} was changed by someone else")

    def _require(self, sources: Sequence[ObjectInfo]) -> None:
        for source in sources:
            if generation_of(self._describe(source.name)) != source.generation:
                raise self._gone(source)

    def _gone(self, info: ObjectInfo) -> NotFound:
        return NotFound(f"{self.url(info.name)} was replaced or deleted")

    def _install(self, file: Path, name: str, if_generation: int, file_crc: int) -> ObjectInfo:
        self._expect(name, if_generation)
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(file, target)
        os.utime(target)
        os.utime(target, ns=(_fine_time_ns(target.stat()),) * 2)
        sync_path(target.parent)
        status = target.stat()
        return ObjectInfo(name, status.st_size, _generation(status), file_crc, status.st_mtime)

    def _unlink(self, name: str) -> None:
        (self._root / name).unlink()
        self._prune(name)

    def _prune(self, name: str) -> None:
        with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
            for parent in list(Path(name).parents)[:-1]:
                if f"{parent}/" != names.TEMP:
                    (self._root / parent).rmdir()

    @contextlib.contextmanager
    def _spool(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Path, int]]:
        path = self._root / names.TEMP / uuid.uuid4().hex
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            written_crc = 0
            with open(path, "wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    written_crc = crc.crc32c(chunk, written_crc)
            sync_path(path)
            yield path, written_crc
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        (self._root / names.OURS).mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._root / _LOCK)
        if not wait_until(self._clock, lock.try_acquire, _LOCK_WAIT):
            raise BlockingIOError(errno.EAGAIN, f"another process holds {_LOCK}")
        try:
            yield
        finally:
            lock.release()
            self._clock.wake()

    @contextlib.contextmanager
    def _errors(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot {action} {self.url(name)}: {error.strerror}"
            if error.errno in _PERMANENT:
                raise StoreError(f"{message}. Check the path and its permissions") from error
            raise TransientError(message) from error


def _fine_time_ns(just_touched: os.stat_result) -> int:
    """Returns the file system's time, with this machine's fraction of a second.

    Its own stamps are too coarse to tell two quick writes apart.
    """
    own = time.time_ns()
    return own + int((just_touched.st_mtime_ns - own) / 1e9) * 10**9


def _generation(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_mtime_ns, status.st_size)) % 2**62 + 1
