"""Locks on files and folders. The kernel drops one when its process dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

_held: set[int] = set()


class FileLock:
    """Only `try_acquire` takes it. The end of a `with` releases it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def __enter__(self) -> FileLock:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def holder(self) -> str:
        """The number of the process that signed it."""
        return self._path.read_text() or "?"

    def try_acquire(self, sign: bool = False) -> bool:
        if self._descriptor is None:
            flags = os.O_RDONLY if self._path.is_dir() else os.O_RDWR | os.O_CREAT
            self._descriptor = _lock(self._path, flags, fcntl.LOCK_EX)
        if self._descriptor is not None and sign:
            with contextlib.suppress(OSError):  # A full disk; the number only serves a message.
                os.ftruncate(self._descriptor, 0)
                os.pwrite(self._descriptor, str(os.getpid()).encode(), 0)
        return self._descriptor is not None

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _unlock(descriptor)

    def is_held(self) -> bool:
        """Tells whether any process holds the lock. Unlike acquiring it, this writes nothing."""
        try:
            descriptor = _lock(self._path, os.O_RDONLY, fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError):
            return False
        _unlock(descriptor)
        return descriptor is None


def _lock(path: Path, flags: int, mode: int) -> int | None:
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    _held.add(descriptor)
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if descriptor in _held:
        _held.remove(descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child may have been forked meanwhile.
        os.close(descriptor)


def _forget_in_child() -> None:
    """Closes a child's copies, or a data loader that outlived a killed job would keep its lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)
