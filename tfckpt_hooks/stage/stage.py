"""The stage: a folder for each `model_dir` that holds saved steps until they are committed.

lock                held by the job that uses the stage
parent.json         the run, and the committed step that the staged ones follow
status.json         the last job's heartbeat
steps/STEP-ID/      a step's files; it counts once manifest.json is there
side/               event files and the like, on their way to the bucket
aside/              steps that were damaged, or that the bucket disagreed with
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import Iterator

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import manifest, names, records
from tfckpt_hooks.formats.manifest import MANIFEST, Parent, SaveAttempt, StagedCheckpoint
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import StallLimit, wait_until
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.locks import FileLock

PARENT = "parent.json"


class Stage:
    def __init__(self, folder: Path, disk: Disk) -> None:
        self.folder = folder
        self.disk = disk
        self.lock_file = folder / "lock"
        self.steps = folder / "steps"
        self.side = folder / "side"
        self.heartbeat_file = folder / "status.json"
        self._lock = FileLock(self.lock_file)

    def create(self) -> None:
        self.disk.make_folder(self.steps)
        self.disk.make_folder(self.side)
        # A job that was killed may have made them without syncing.
        self.disk.sync(self.folder)
        self.disk.sync(self.folder.parent)

    def create_if_deleted(self) -> None:
        if not self.side.is_dir():
            self.create()

    def is_in_use(self) -> bool:
        return self._lock.is_held()

    def lock(self, clock: Clock, limit: float) -> None:
        """Takes the stage's lock, which keeps two jobs on one machine out of each other's way."""

        def describe() -> str:
            return f"Process {self._lock.holder} holds the stage {self.folder}. Stop it"

        acquire = functools.partial(self._lock.try_acquire, sign=True)
        if not acquire():
            logger.warning("%s, or wait for it to notice the takeover.", describe())
            wait_until(clock, acquire, StallLimit(clock, limit, describe))

    def unlock(self) -> None:
        self._lock.release()

    def new_save(self, prefix: str, step: int, id: str, time: float, part_size: int) -> SaveAttempt:
        return SaveAttempt(prefix, step, id, time, part_size, self.steps / f"{step}-{id}")

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot use the stage {self.folder}: {error}. Check the disk, or set staging_dir "
                "to a folder that you can write to."
            ) from error

    def step_folders(self) -> list[Path]:
        """Returns the steps' folders, oldest first, sealed or not."""
        found = self.steps.iterdir() if self.steps.is_dir() else ()
        ours = [path for path in found if re.fullmatch("[0-9]+-[0-9a-f]+", path.name)]
        return sorted(ours, key=lambda path: (step_in(path), path.name))

    def sealed_steps(self) -> list[StagedCheckpoint]:
        """Returns the steps whose manifests can be read, without a look at their bytes."""
        steps = []
        for folder in self.step_folders():
            with contextlib.suppress(FormatError, FileNotFoundError):
                steps.append(manifest.read_manifest(folder))
        return steps

    def basename(self) -> str | None:
        return next((step.save.prefix.rpartition("-")[0] for step in self.sealed_steps()), None)

    def run_id(self) -> str:
        """Returns the id of the stage's run, or "" if no record tells it."""
        parent = self.parent()
        return parent.run_id if parent else next((s.run_id for s in self.sealed_steps()), "")

    def parent(self) -> Parent | None:
        return manifest.read_parent(self.folder / PARENT)

    def last_commit_time(self) -> float:
        return (self.folder / PARENT).stat().st_mtime

    def heartbeat(self) -> records.Heartbeat | None:
        try:
            with open(self.heartbeat_file, "rb") as file:
                return records.parse_heartbeat(file.read(records.MAX_RECORD_BYTES + 1))
        except OSError:
            return None

    def set_heartbeat(self, beat: records.Heartbeat) -> None:
        """Writes the heartbeat without a sync, which would wait for a checkpoint's writes."""
        temporary = self.heartbeat_file.with_suffix(".tmp")
        self.disk.write(temporary, [records.serialize_heartbeat(beat)])
        self.disk.rename(temporary, self.heartbeat_file)

    def set_parent(self, parent: Parent) -> None:
        if parent != self.parent():
            self.disk.replace_durably(self.folder / PARENT, manifest.serialize_parent(parent))
        else:
            self.disk.sync(self.folder)  # Its writer may have been killed before it synced.

    def release(self, staged: StagedCheckpoint) -> None:
        """Removes the newest committed step. Its manifest becomes the parent, needing no room."""
        if (staged.save.folder / MANIFEST).is_file():
            self.disk.rename(staged.save.folder / MANIFEST, self.folder / PARENT)
        self.disk.make_folder(self.steps)  # Someone may have deleted it.
        self.set_parent(staged.as_parent)
        self.discard(staged.save.folder)
        self.disk.sync(self.steps)  # Or a power cut brings old steps back, to fill aside/.

    def discard(self, folder: Path) -> None:
        self.disk.remove(folder / MANIFEST)
        self.disk.remove(folder / names.INDEX)
        self.disk.remove(folder)

    def space(self) -> tuple[int, int]:
        """Returns the bytes that are free on its disk, and the bytes in all."""
        return self.disk.space(self.folder)

    def aside_bytes(self) -> int:
        files = (self.folder / "aside").rglob("*")
        return sum(path.stat().st_size for path in files if path.is_file())

    def set_aside(self, path: Path) -> Path:
        aside = self.folder / "aside"
        copies = (aside / f"{path.name}.{number}" for number in itertools.count(2))
        target = next(t for t in itertools.chain([aside / path.name], copies) if not t.exists())
        self.disk.make_folder(aside)
        self.disk.sync(self.folder)
        self.disk.rename(path, target)
        return target


def step_in(step_folder: Path) -> int:
    return int(step_folder.name.partition("-")[0])


def parse_staging_dir(value: str | os.PathLike[str] | None) -> Path:
    """Checks the setting. Its default is not /tmp or a cache, which reboots and cleaners empty."""
    if value is None:
        state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        value = os.path.join(state_home, "tfckpt-hooks")
    if (
        not isinstance(value, (str, os.PathLike))
        or not os.fspath(value).strip()
        or "\0" in os.fspath(value)
    ):
        raise SettingError(f"staging_dir must be the path of a local folder, not {value!r}.")
    text = re.sub("^file://(?=/)", "", os.fspath(value))
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", text):
        raise SettingError(
            f"staging_dir={text!r} is not on this machine. It holds checkpoints while the bucket "
            "is down, so give a folder on a local disk."
        )
    return Path(os.path.abspath(os.path.expanduser(text)))


def stage_folder(staging_dir: Path, model_dir: Location) -> Path:
    if model_dir.contains(staging_dir):
        raise SettingError(
            f"staging_dir={str(staging_dir)!r} is inside model_dir. Choose a folder outside it."
        )
    identity = str(model_dir) if model_dir.bucket else os.path.realpath(model_dir.path)
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", identity)[-48:].strip("-")
    return staging_dir / f"{readable}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]}"
