"""What a run's folder holds, as far as the names tell."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.storage.store import ObjectInfo

_V1 = "v1:"  # Stands before the name of a V1 file, in place of a suffix.
_USUAL_PREFIX = re.compile(r".*\.ckpt(-[0-9]+)?")
_MARK = re.compile(
    rf"{re.escape(names.PARTS)}([0-9]{{1,19}})-\w+/commit-([0-9]{{1,20}})-([0-9a-f]{{8}})"
)


class Checkpoint(NamedTuple):
    """One checkpoint's files."""

    prefix: str
    basename: str
    step: int  # The number in its name, or NO_STEP.
    files: dict[str, ObjectInfo]  # By suffix.

    @property
    def number(self) -> int | None:
        return None if self.step == names.NO_STEP else self.step

    @property
    def index_file(self) -> ObjectInfo | None:
        return self.files.get(names.INDEX)

    @property
    def shard_count(self) -> int | None:
        """Of a full set of data files, or None if there is no such set."""
        counts = collections.Counter(
            int(suffix[-5:]) for suffix in self.files if suffix.startswith("data-")
        )
        return next((count for count, present in counts.items() if count == present), None)

    @property
    def is_v1(self) -> bool:
        return self.index_file is None and any(suffix.startswith(_V1) for suffix in self.files)

    @property
    def has_data(self) -> bool:
        return any(suffix.startswith(("data-", _V1)) for suffix in self.files)

    @property
    def has_all_files(self) -> bool:
        """Judged by names alone; `examine` judges the bytes."""
        return self.is_v1 or (self.index_file is not None and self.shard_count is not None)

    @property
    def size(self) -> int:
        return sum(info.size for info in self.files.values())

    @property
    def updated(self) -> float:
        return max(info.updated for info in self.files.values())


class StoredState(NamedTuple):
    info: ObjectInfo | None
    state: State | None
    problem: str | None  # Why there is no state.
    has_byte_order_mark: bool = False  # We read such a file; TensorFlow does not.


def group_files(objects: Iterable[ObjectInfo], named: str | None = None) -> list[Checkpoint]:
    """By number, then by name. Objects that are no checkpoint's files are passed over.

    A V1 file has no suffix, so it counts only beside a `.meta`, with a usual name, or if `named`.
    """
    files: dict[str, dict[str, ObjectInfo]] = collections.defaultdict(dict)
    others = []
    for info in objects:
        name = names.parse_any_file_name(info.name)
        if name:
            files[name.prefix][name.suffix] = info
        elif info.size and info.name != names.STATE and not info.name.startswith("._"):
            others.append(info)
    for info in others:
        prefix = names.v1_prefix(info.name)
        known = files.get(prefix, {})
        likely = names.META in known or prefix == named or _USUAL_PREFIX.fullmatch(prefix)
        if likely and names.INDEX not in known:
            files[prefix][_V1 + info.name] = info
    found = (Checkpoint(prefix, *names.split_prefix(prefix), own) for prefix, own in files.items())
    return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.prefix))


def family(checkpoints: Iterable[Checkpoint], basename: str) -> list[Checkpoint]:
    """The numbered checkpoints of one Saver."""
    return [one for one in checkpoints if one.basename == basename and one.step != names.NO_STEP]


def basename_of(state: State | None) -> str:
    name = names.parse_prefix(state.latest) if state else None
    return name.basename if name else names.DEFAULT_BASENAME


class Pins:
    """A pin is named for a step, or for a checkpoint."""

    def __init__(self, pins: Iterable[str]) -> None:
        self._pins = {pin.lstrip("0") or "0" if pin.isdigit() else pin for pin in pins}

    def any_of(self, pin_names: set[str]) -> bool:
        return bool(self._pins & pin_names)

    def __contains__(self, prefix: object) -> bool:
        return prefix in self._pins or str(names.step_of(str(prefix))) in self._pins


class Mark(NamedTuple):
    """An empty object among a commit's parts, which tells it from files that someone else put
    there. It counts for nothing once the index or the state file has changed."""

    step: int
    state_generation: int
    index_crc: int | None


def mark_name(staged: StagedCheckpoint, state_generation: int) -> str:
    return f"{staged.save.parts}commit-{state_generation}-{staged.index_file.crc:08x}"


def parse_mark(name: str) -> Mark | None:
    match = _MARK.fullmatch(name)
    return Mark(int(match[1]), int(match[2]), int(match[3], 16)) if match else None
