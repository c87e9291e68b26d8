"""Keeps an appender's unsent bytes in the stage, where they outlast the job.

`NAME@whole` replaces a file, and `NAME@OFFSET` is appended to one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Callable
from urllib.parse import quote, unquote

from tfckpt_hooks.errors import SourceError
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.store import Body

_FILE_NAME = re.compile(r"(.+)@(whole|[0-9]+)")
_OPERATIVE_CONFIG = "operative_config.gin"


@dataclasses.dataclass(eq=False)
class Segment:
    """Bytes that belong at `offset` in the file `name`. Without an offset, they are all of it."""

    name: str
    offset: int | None
    size: int
    content: bytes | Path

    def body(self) -> Body:
        content = self.content
        if isinstance(content, Path):
            return Body.of_file(content, 0, self.size)
        return Body.of_bytes(content)


class Spool:
    """Moves segments to disk. `charge(size, force)` books room, and says if there was any."""

    def __init__(self, stage: Stage, charge: Callable[[int, bool], bool]) -> None:
        self._stage, self._disk, self._charge = stage, stage.disk, charge

    def load(self) -> list[Segment]:
        """Returns what an earlier job left, in order."""
        found = []
        for path in self._stage.side.iterdir():
            match = _FILE_NAME.fullmatch(path.name)
            if match:
                offset = None if match[2] == "whole" else int(match[2])
                found.append(Segment(unquote(match[1]), offset, path.stat().st_size, path))
                self._charge(found[-1].size, True)
            else:
                self._disk.remove(path)
        return sorted(found, key=lambda segment: (segment.name, segment.offset or 0))

    def take(self, segment: Segment) -> bool:
        """Moves the segment's content to disk. Returns False if there is no room."""
        place = "whole" if segment.offset is None else segment.offset
        path = self._stage.side / f"{quote(segment.name, safe='')}@{place}"
        # A newer whole file waits in memory for the older, which may be in mid-upload.
        if isinstance(segment.content, Path) or path.exists():
            return True
        if not self._charge(segment.size, False):
            return False
        try:
            self._disk.replace_durably(path, segment.content)
        except OSError:
            self._charge(-segment.size, True)
            with contextlib.suppress(OSError):
                self._disk.remove(path.with_name(path.name + ".tmp"))
            return False
        segment.content = path
        return True

    def release(self, segment: Segment) -> None:
        """Frees a segment's room. Gin's config stays beside the spool, for a push elsewhere."""
        if segment.name == _OPERATIVE_CONFIG:
            copy = self._stage.folder / segment.name
            with contextlib.suppress(OSError, SourceError):
                self._disk.write(copy.with_suffix(".tmp"), map(bytes, segment.body().chunks()))
                self._disk.rename(copy.with_suffix(".tmp"), copy)
        if isinstance(segment.content, Path):
            self._disk.remove(segment.content)
            self._charge(-segment.size, True)
