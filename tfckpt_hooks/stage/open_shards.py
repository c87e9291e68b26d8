"""Lets a restore read the newest staged checkpoint's shards in place of downloading them."""

from __future__ import annotations

import contextlib
import os
import threading

from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.store import ObjectInfo


class StagedShards:
    """Keeps shards open, and so readable after their commit has deleted them."""

    def __init__(self) -> None:
        self._files: dict[tuple[int, int | None], int] = {}  # By size and CRC.
        self._lock = threading.Lock()  # Or a late read could meet a descriptor that was reused.

    def keep_newest(self, stage: Stage) -> None:
        with contextlib.suppress(OSError):
            for staged in stage.sealed_steps()[-1:]:
                self.close()
                for file in staged.files:
                    if file.remote is None and file.suffix.startswith("data-"):
                        path = staged.save.path_of(file.suffix)
                        if (file.size, file.crc) not in self._files:
                            self._files[file.size, file.crc] = os.open(path, os.O_RDONLY)

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes | None:
        with contextlib.suppress(KeyError, OSError):
            with self._lock:
                descriptor = os.dup(self._files[info.size, info.crc])
            with open(descriptor, "rb", buffering=0):
                data = os.pread(descriptor, end - start, start)
            return data if len(data) == end - start else None
        return None

    def close(self) -> None:
        with self._lock:
            while self._files:
                os.close(self._files.popitem()[1])
