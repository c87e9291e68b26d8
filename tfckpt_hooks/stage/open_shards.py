"""Lets a restore read the newest staged checkpoint's shards in place of downloading them."""

from __future__ import annotations

import contextlib
import os
import threading

from tfckpt_hooks.formats.segments import by_final_file
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.store import ObjectInfo


class StagedShards:
    """Keeps shards open, and so readable after their commit has deleted them."""

    def __init__(self) -> None:
        # By a shard's size and CRC: the start, end and descriptor of each segment that is here.
        self._files: dict[tuple[int, int | None], list[tuple[int, int, int]]] = {}
        self._lock = threading.Lock()  # Or a late read could meet a descriptor that was reused.

    def keep_newest(self, stage: Stage) -> None:
        with contextlib.suppress(OSError):
            for staged in stage.sealed_steps()[-1:]:
                self.close()
                for file, segments in by_final_file(staged.files).items():
                    if file.suffix.startswith("data-") and (file.size, file.crc) not in self._files:
                        opened, end = self._files.setdefault((file.size, file.crc), []), 0
                        for segment in segments:
                            path, end = staged.save.path_of(segment.suffix), end + segment.size
                            if segment.remote is None:
                                opened.append((end - segment.size, end, os.open(path, os.O_RDONLY)))

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes | None:
        """Returns that range of a committed shard, or None unless all of it is here."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as duplicates:
            with self._lock:
                wanted = [
                    (first, last, duplicates.enter_context(open(os.dup(descriptor), "rb", 0)))
                    for first, last, descriptor in self._files.get((info.size, info.crc), ())
                    if first < end and start < last
                ]
            data = b"".join(
                os.pread(file.fileno(), min(end, last) - max(start, first), max(0, start - first))
                for first, last, file in wanted
            )
            return data if len(data) == end - start else None
        return None

    def close(self) -> None:
        with self._lock:
            while self._files:
                for _, _, descriptor in self._files.popitem()[1]:
                    os.close(descriptor)
