"""Groups a folder's files into checkpoints, and reads pins and marks, all by their names alone."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple, Sequence

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.storage.store import ObjectInfo

_USUAL_PREFIX = re.compile(r".*\.ckpt(-[0-9]+)?")
_MARK = re.compile(
    rf"{re.escape(names.PARTS)}([0-9]{{1,19}})-\w+/commit-([0-9]{{1,20}})-([0-9a-f]{{8}})"
)


class Checkpoint(NamedTuple):
    """One checkpoint's files."""

    prefix: str
    basename: str
    step: int  # The number in its name, or NO_STEP.
    files: dict[str, ObjectInfo]  # By suffix. A V1 file has none, and is under its whole name.
    is_v1: bool = False

    @property
    def number(self) -> int | None:
        return None if self.step == names.NO_STEP else self.step

    @property
    def index_file(self) -> ObjectInfo | None:
        return self.files.get(names.INDEX)

    @property
    def shard_count(self) -> int | None:
        """How many data files a full set has, or None if there is no full set."""
        counts = collections.Counter(
            int(suffix[-5:]) for suffix in self.files if suffix.startswith("data-")
        )
        return next((count for count, present in counts.items() if count == present), None)

    @property
    def has_data(self) -> bool:
        return self.is_v1 or any(suffix.startswith("data-") for suffix in self.files)

    @property
    def has_all_files(self) -> bool:
        """Whether it has an index and every shard. `examine` judges their bytes."""
        return self.is_v1 or (self.index_file is not None and self.shard_count is not None)

    @property
    def size(self) -> int:
        return sum(info.size for info in self.files.values())

    @property
    def updated(self) -> float:
        return max(info.updated for info in self.files.values())

    def is_step_of(self, basename: str) -> bool:
        return self.basename == basename and self.step != names.NO_STEP


class StoredState(NamedTuple):
    info: ObjectInfo | None
    state: State | None
    problem: str | None  # Why there is no state.
    has_byte_order_mark: bool = False  # We read such a file; TensorFlow does not.


def group_files(objects: Iterable[ObjectInfo], named: str | None = None) -> list[Checkpoint]:
    """Returns the checkpoints among the objects, by number and then by name.

    A V1 file has no suffix, so it counts only beside a `.meta`, with a usual name, or if `named`.
    """
    files: dict[str, dict[str, ObjectInfo]] = collections.defaultdict(dict)
    others, v1 = [], set()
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
            files[prefix][info.name] = info
            v1.add(prefix)
    found = (Checkpoint(p, *names.split_prefix(p), own, p in v1) for p, own in files.items())
    return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.prefix))


def family(checkpoints: Iterable[Checkpoint], basename: str) -> list[Checkpoint]:
    """Returns one Saver's numbered checkpoints, less any in the V1 format, which we never move."""
    return [one for one in checkpoints if one.is_step_of(basename) and not one.is_v1]


def index_first(files: Sequence[ObjectInfo]) -> list[list[ObjectInfo]]:
    """Splits files into two batches for removal, since an index makes a checkpoint look whole."""
    ending = f".{names.INDEX}"
    return [[i for i in files if i.name.endswith(ending) == is_index] for is_index in (True, False)]


class Pins:
    """A run's pins, each of which is named for a step or for a checkpoint."""

    def __init__(self, pins: Iterable[str]) -> None:
        self.names = {pin.lstrip("0") or "0" if pin.isdigit() else pin for pin in pins}

    def __contains__(self, prefix: object) -> bool:
        return prefix in self.names or str(names.step_of(str(prefix))) in self.names


class Mark(NamedTuple):
    """An empty object among a commit's parts, which tells its files from someone else's.

    It counts for nothing once the index or the state file has changed.
    """

    step: int
    state_generation: int
    index_crc: int | None


def mark_name(staged: StagedCheckpoint, state_generation: int) -> str:
    return f"{staged.save.parts}commit-{state_generation}-{staged.index_file.crc:08x}"


def parse_mark(name: str) -> Mark | None:
    match = _MARK.fullmatch(name)
    return Mark(int(match[1]), int(match[2]), int(match[3], 16)) if match else None
