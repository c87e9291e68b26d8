"""Local disk changes, as one replaceable object, so that tests can fail or crash at each."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path
from typing import Iterable


class Disk:
    def make_folder(self, path: Path, durably: bool = True) -> None:
        """Makes a folder that is private to the user, since it will hold model weights."""
        if not path.is_dir():
            self.make_folder(path.parent)
            path.mkdir(mode=0o700, exist_ok=True)
            if durably:
                self.sync(path.parent)

    def write(self, path: Path, chunks: Iterable[bytes], append: bool = False) -> None:
        with open(path, "ab" if append else "wb") as file:
            file.writelines(chunks)

    def sync(self, path: Path) -> None:
        sync_path(path)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def remove(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def space(self, path: Path) -> tuple[int, int]:
        """Returns the bytes that are free, and the bytes in all."""
        usage = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists()))
        return usage.free, usage.total

    def replace_durably(self, path: Path, data: bytes) -> None:
        """Replaces a file so that, after a power cut, it holds the old content or the new."""
        temporary = path.with_name(path.name + ".tmp")
        self.write(temporary, [data])
        self.sync(temporary)
        self.rename(temporary, path)
        self.sync(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
