"""What a run's folder holds, and whether it is whole. Nothing here writes."""

from __future__ import annotations

import collections
import functools
from typing import Iterable, NamedTuple

from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import Index, ShardContents, check_index_size, parse_index
from tfckpt_hooks.formats.state import State, check_state_size, parse_state
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.publish.ownership import despite_races
from tfckpt_hooks.publish.workers import Workers
from tfckpt_hooks.storage.store import ObjectInfo, Store


class StoredStep(NamedTuple):
    prefix: str
    basename: str
    step: int
    files: dict[str, ObjectInfo]  # By suffix.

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
    def has_all_files(self) -> bool:
        """Judged by names alone; `find_damage` judges the bytes."""
        return self.index_file is not None and self.shard_count is not None


class StoredState(NamedTuple):
    info: ObjectInfo | None
    state: State | None
    problem: str | None  # Why there is no state.
    has_byte_order_mark: bool = False  # We read such a file; TensorFlow does not.


def group_steps(objects: Iterable[ObjectInfo]) -> list[StoredStep]:
    """Oldest first. Objects that are no checkpoint's files are passed over."""
    steps: dict[str, StoredStep] = {}
    for info in objects:
        name = names.parse_file_name(info.name)
        if name:
            step = StoredStep(name.prefix, name.basename, name.step, {})
            steps.setdefault(name.prefix, step).files[name.suffix] = info
    return sorted(steps.values(), key=lambda step: (step.step, step.prefix))


def list_steps(store: Store, basename: str) -> list[StoredStep]:
    steps = group_steps(store.list(f"{basename}-", recursive=False))
    return [step for step in steps if step.basename == basename]


def basename_of(state: State | None) -> str:
    name = names.parse_prefix(state.latest) if state else None
    return name.basename if name else names.DEFAULT_BASENAME


def list_files(store: Store, prefix: str) -> dict[str, ObjectInfo]:
    """One step's files, by suffix."""
    steps = group_steps(store.list(f"{prefix}.", recursive=False))
    return next((step.files for step in steps if step.prefix == prefix), {})


def list_pins(store: Store) -> set[int]:
    pins = (info.name[len(names.PINS) :] for info in store.list(names.PINS))
    return {int(pin) for pin in pins if pin.isascii() and pin.isdigit()}


def read_state(store: Store, name: str = names.STATE) -> StoredState:
    def read() -> StoredState:
        info = store.stat(name)
        if info is None:
            return StoredState(None, None, "it is missing")
        try:
            check_state_size(info.size)
            data = store.read_all(info)
            return StoredState(info, parse_state(data), None, not data[:1].isascii())
        except FormatError as error:
            return StoredState(info, None, str(error))

    return despite_races(read)  # A commit may replace it between the two requests.


def read_index(store: Store, info: ObjectInfo) -> Index:
    check_index_size(info.size)
    return parse_index(store.read_all(info))


def find_damage(
    store: Store, step: StoredStep, deep: bool = False, workers: Workers | None = None
) -> list[str]:
    """One line for each bad file; none if the step is whole. `workers` take a shard each."""
    if step.index_file is None:
        return [f"{step.prefix}.{names.INDEX} is missing"]
    try:
        index = read_index(store, step.index_file)
    except FormatError as error:
        return [f"{step.index_file.name} is damaged: {error}"]

    def check(number: int, contents: ShardContents) -> str | None:
        suffix = names.data_suffix(number, index.shard_count)
        shard = step.files.get(suffix)
        problem = find_shard_damage(store, shard, contents, deep) if shard else "is missing"
        return problem and f"{step.prefix}.{suffix} {problem}"

    checks = [functools.partial(check, *shard) for shard in enumerate(index.by_shard())]
    problems = workers.run_all(checks) if workers else [task() for task in checks]
    return [problem for problem in problems if problem]


def find_shard_damage(
    store: Store, shard: ObjectInfo, contents: ShardContents, deep: bool = False
) -> str | None:
    size = bundle.shard_size(contents)
    if shard.size != size:
        return f"has {shard.size:,} bytes where the index says {size:,}"
    try:
        expected = bundle.shard_crc(contents, functools.partial(store.read_chunks, shard), deep)
    except FormatError as error:
        return f"is damaged: {error}"
    if not deep and store.crc_of(shard) != expected:
        return "is damaged: its checksum does not match the index"
    return None
