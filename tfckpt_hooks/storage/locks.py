"""Keeps two jobs on one machine out of each other's stage."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock

_held: set[int] = set()


class StageLock:
    """The kernel drops it when its process dies, so a dead job never blocks a restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def acquire(self, clock: Clock, limit: float) -> None:
        started = clock.monotonic()
        next_report = 0.0
        while not self._try_acquire():
            waited = clock.monotonic() - started
            holder = f"Process {self._path.read_text() or '?'} holds the stage {self._path.parent}"
            if waited >= limit:
                raise CheckpointError(f"{holder}, still after {format_seconds(waited)}. Stop it.")
            if waited >= next_report:
                next_report += 60
                logger.warning("%s. Waiting for it to notice the takeover and stop.", holder)
            clock.sleep(0.2)

    def release(self) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = None

    def _try_acquire(self) -> bool:
        if self._descriptor is not None:
            return True
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        _held.add(descriptor)
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, str(os.getpid()).encode())
        except OSError:
            pass  # The disk is full; the number only serves a message.
        return True


def is_held(path: Path) -> bool:
    """Whether a live job holds it. Unlike acquiring it, this writes nothing."""
    try:
        with open(path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def _forget_in_child() -> None:
    """A forked data loader that outlived a killed job would otherwise keep its lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)
