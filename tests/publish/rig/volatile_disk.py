"""A disk that knows what a power cut would leave of it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from tests.publish.rig.memory_store import Operation
from tfckpt_hooks.storage.disk import Disk


@contextlib.contextmanager
def scratch_folder():
    """In memory where the system allows, since a sweep makes files by the hundred thousand."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as f:
        yield Path(f)


class _File:
    def __init__(self):
        self.live = self.synced = b""


class _Folder:
    def __init__(self):
        self.live, self.synced = {}, {}


class VolatileDisk(Disk):
    """Real files under `root`, each change passing through `gate`.

    A file's bytes last once the file is synced, and a name once its folder is. A rename is atomic.
    """

    def __init__(self, root, now):
        self.root, self._now = root, now
        self.gate = lambda operation: operation.apply()
        self._top = _Folder()
        self._unsynced = []  # Each a list of (folder, name, node or None).
        root.mkdir()

    def make_folder(self, path, durably=True):
        def apply():
            path.mkdir()
            self._link((path, _Folder()))

        if not path.is_dir():
            self.make_folder(path.parent)
            self._do("mkdir", path, apply)
            if durably:
                self.sync(path.parent)

    def write(self, path, chunks, append=False):
        def apply():
            Disk.write(self, path, [data], append)
            if path.name not in self._node(path.parent).live:
                self._link((path, _File()))
            file = self._node(path)
            file.times = (self._now(),) * 2
            os.utime(path, file.times)
            file.live = file.live + data if append else data

        data = b"".join(chunks)
        self._do("write", path, apply)

    def sync(self, path):
        self._do("sync", path, lambda: self._sync(self._node(path)))

    def rename(self, source, target):
        def apply():
            Disk.rename(self, source, target)
            self._link((source, None), (target, self._node(source)))

        self._do("rename", source, apply)

    def remove(self, path):
        def apply():
            if path.exists():
                Disk.remove(self, path)
                self._link((path, None))

        self._do("remove", path, apply)

    def cut_power(self, survives=lambda: False):
        """`survives` is asked of each change that was not synced."""
        for change in self._unsynced:
            if survives():
                _persist(change)
        self._unsynced = []
        shutil.rmtree(self.root)
        self._top = _restore(self._top, self.root, survives)

    def _do(self, kind, path, apply):
        name = str(path)[len(str(self.root)) + 1 :]
        self.gate(Operation(f"disk-{kind}", name, apply))

    def _node(self, path):
        node = self._top
        for name in path.parts[len(self.root.parts) :]:
            node = node.live[name]
        return node

    def _link(self, *entries):
        change = [(self._node(path.parent), path.name, node) for path, node in entries]
        for folder, name, node in change:
            _assign(folder.live, name, node)
        self._unsynced.append(change)

    def _sync(self, node):
        if isinstance(node, _File):
            node.synced = node.live
            return
        # A rename takes along the earlier changes to the names that it touches.
        due, rest, touched = [], [], set()
        for change in reversed(self._unsynced):
            names = {(folder, name) for folder, name, _ in change}
            if names & touched or any(folder is node for folder, _ in names):
                touched |= names
                due.append(change)
            else:
                rest.append(change)
        for change in reversed(due):
            _persist(change)
        self._unsynced = rest[::-1]


def _persist(change):
    for folder, name, node in change:
        _assign(folder.synced, name, node)


def _assign(entries, name, node):
    if node is None:
        entries.pop(name, None)
    else:
        entries[name] = node


def _restore(node, path, survives):
    if isinstance(node, _File):
        file = _File()
        file.live = file.synced = node.live if survives() else node.synced
        file.times = node.times
        path.write_bytes(file.live)
        os.utime(path, file.times)
        return file
    path.mkdir()
    folder = _Folder()
    folder.live = {n: _restore(child, path / n, survives) for n, child in node.synced.items()}
    folder.synced = dict(folder.live)
    return folder
