"""One bucket's objects: sorted in memory, and journalled so that they survive a restart."""

from __future__ import annotations

import bisect
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

from tfckpt_hooks.testing._server.blobs import Blob, BlobFolder


@dataclass(frozen=True)
class StoredObject:
    bucket: str
    name: str
    generation: int  # Also the time of creation, in microseconds.
    size: int
    crc32c: int
    blobs: tuple[Blob, ...]
    attributes: dict[str, Any]  # What the writer set: contentType, metadata and the like.


class Catalog:
    """Keeps the buckets and their objects by name. The store holds its lock around every use."""

    def __init__(self, folder: Path, blobs: BlobFolder) -> None:
        self._journal = folder / "objects.jsonl"
        self.objects: dict[str, StoredObject] = {}
        for name, entry in self._replay().items():
            entry.update(bucket=folder.name, blobs=tuple(blobs.adopt(*b) for b in entry["blobs"]))
            self.objects[name] = StoredObject(**entry)
        self._names = sorted(self.objects)
        if self._journal.exists():
            compacted = self._journal.with_suffix(".tmp")
            compacted.write_text("".join(map(_journal_line, self.objects.values())))
            compacted.replace(self._journal)

    def put(self, stored: StoredObject) -> None:
        self._append(_journal_line(stored))
        if stored.name not in self.objects:
            bisect.insort(self._names, stored.name)
        self.objects[stored.name] = stored

    def remove(self, name: str) -> None:
        self._append(json.dumps({"name": name}) + "\n")
        del self._names[bisect.bisect_left(self._names, name)]
        del self.objects[name]

    def walk(
        self, prefix: str, delimiter: str, start: str
    ) -> Iterator[tuple[str, StoredObject | None]]:
        """Yields the entries from `start` on, in order. A folded prefix has no object."""
        names = self._names
        position = bisect.bisect_left(names, max(prefix, start))
        while position < len(names) and names[position].startswith(prefix):
            name = names[position]
            cut = name.find(delimiter, len(prefix)) if delimiter else -1
            if cut < 0:
                yield name, self.objects[name]
                position += 1
            else:
                folded = name[: cut + len(delimiter)]
                yield folded, None
                position = bisect.bisect_left(names, folded + "\U0010ffff" * 256)

    def _append(self, line: str) -> None:
        with self._journal.open("a") as file:
            file.write(line)

    def _replay(self) -> dict[str, dict[str, Any]]:
        entries: dict[str, dict[str, Any]] = {}
        if self._journal.exists():
            # What follows the last newline is empty, or a line torn by a kill.
            for line in self._journal.read_text().split("\n")[:-1]:
                entry = json.loads(line)
                if "generation" in entry:
                    entries[entry["name"]] = entry
                else:
                    del entries[entry["name"]]
        return entries


def _journal_line(stored: StoredObject) -> str:
    blobs = [(os.path.basename(blob.path), blob.size, blob.crc32c) for blob in stored.blobs]
    return json.dumps({**vars(stored), "blobs": blobs}) + "\n"
