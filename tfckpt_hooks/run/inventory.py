"""Lists every checkpoint in a folder, as a read-only view that commands ask their questions."""

from __future__ import annotations

import os
import re
from typing import Container, NamedTuple

from tfckpt_hooks.errors import NotFound, SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, family, group_files
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose, repair_command
from tfckpt_hooks.run.latest import Latest, StateFault, find_latest
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.location import Location

# What CheckpointInputPipelineHook saves: an iterator's place, under a state file of its own.
_INPUT_PIPELINE = re.compile(r"input(_\w+_[0-9]+)?\.ckpt")
_STOCK_TEMP_FOLDER = re.compile(r"([^/]+)_temp(_[0-9a-f-]+)?/")


class NoRunError(SettingError):
    """The path is no folder of checkpoints. It may be the path of one checkpoint."""


class RunView(NamedTuple):
    """A folder as one listing found it. Commands ask it, and choose only what to do."""

    reader: RunReader
    location: Location
    stored: StoredState
    basename: str  # Of the checkpoints that a bare number means.
    checkpoints: list[Checkpoint]  # That family's last, and each family oldest first.
    folders: list[str]
    size: int  # Of the objects outside those folders.
    input_states: list[Checkpoint]  # The input pipelines', oldest first.

    @property
    def state(self) -> State | None:
        return self.stored.state

    @property
    def steps(self) -> list[Checkpoint]:
        return family(self.checkpoints, self.basename)

    @property
    def latest_prefix(self) -> str | None:
        return prefix_of(self.state.latest) if self.state else None

    @property
    def retiring(self) -> set[str]:
        """The prefixes that a job is deleting, so it is no fault if they lack files."""
        state = self.state
        return {p for p, _ in state.retiring} - {prefix_of(state.latest)} if state else set()

    @property
    def stock_temp_folders(self) -> list[str]:
        prefixes = {checkpoint.prefix for checkpoint in self.checkpoints}
        return [
            match[0]
            for match in filter(None, map(_STOCK_TEMP_FOLDER.fullmatch, self.folders))
            if match[1] in prefixes or ".ckpt" in match[1] or step_of(match[1]) != names.NO_STEP
        ]

    @property
    def remaining(self) -> list[Checkpoint]:
        """Every checkpoint, less the remains of those that a job has begun to delete."""
        retiring = self.retiring
        return [one for one in self.checkpoints if one.has_all_files or one.prefix not in retiring]

    def latest(self) -> Latest:
        return find_latest(self.reader, self.stored, self.checkpoints)

    def diagnose(self, basename: str, adopt: bool = True) -> Diagnosis:
        return diagnose(self.reader, self.stored, self.checkpoints, basename, adopt=adopt)

    def pointing_at(self, one: Checkpoint) -> Diagnosis:
        """Returns the diagnosis for a state file that is to name `one`, with nothing moved."""
        steps = family(self.checkpoints, one.basename)
        return Diagnosis(stored=self.stored, basename=one.basename, steps=steps, newest=one)

    def remedy(self, latest: Latest, whole: Container[str]) -> str | None:
        """Returns a repair command that will work, given the prefixes that are `whole`."""
        usable = [one for one in self.checkpoints if one.prefix in whole]
        has_fallback = family(usable, self.basename) and latest.fault != StateFault.REFUSED
        if latest.may_load or has_fallback:
            return repair_command(str(self.location))
        return repair_command(str(self.location), self.handle(usable[-1])) if usable else None

    def handle(self, checkpoint: Checkpoint) -> str:
        """Returns what to type for it after --step."""
        return str(checkpoint.step) if checkpoint.is_step_of(self.basename) else checkpoint.prefix

    def label(self, checkpoint: Checkpoint) -> str:
        """Returns what messages call it."""
        handle = self.handle(checkpoint)
        return handle if handle == checkpoint.prefix else f"step {handle}"

    def pin_names(self, checkpoint: Checkpoint) -> set[str]:
        """Returns the names that would pin it. A bare number is first the main family's."""
        taken = any(s.step == checkpoint.step and s != checkpoint for s in self.steps)
        return {checkpoint.prefix} if taken else {checkpoint.prefix, str(checkpoint.step)}

    def pinned(self) -> set[str]:
        pins = self.reader.pins()
        likely = (one for one in self.checkpoints if one.prefix in pins)
        return {one.prefix for one in likely if pins.names & self.pin_names(one)}

    def require_run(self) -> RunView:
        if (
            self.checkpoints
            or self.stored.info
            or self.stock_temp_folders
            or names.OURS in self.folders
        ):
            return self
        location = self.location
        name = prefix_of(location.path.rstrip("/"))
        if self.folders:
            remedy = f"Give the run's model_dir. Folders there: {some_of(self.folders)}"
        elif ".ckpt" in name or step_of(name) != names.NO_STEP:
            remedy = "If that names a checkpoint, give the folder that holds it."
        else:
            remedy = "Check the spelling: it should be the run's model_dir."
        exists = location.bucket or os.path.isdir(location.path)
        problem = "holds no checkpoints" if exists else "does not exist"
        raise NoRunError(f"{location} {problem}. {remedy}")

    def require(self, choice: str) -> Checkpoint:
        """Finds a checkpoint by its number, its name, or the name of one of its files."""
        number = int(choice) if re.fullmatch("[0-9]{1,19}", choice) else None
        file = names.parse_any_file_name(prefix_of(choice))
        for found in (
            [step for step in self.steps if step.step == number],
            [c for c in self.checkpoints if c.prefix == prefix_of(choice)],
            [c for c in self.checkpoints if file and c.prefix == file.prefix],
            [c for c in self.checkpoints if c.step == number],
        ):
            if len(found) > 1:
                both = some_of([checkpoint.prefix for checkpoint in found])
                raise SettingError(
                    f"Several checkpoints have the number {number}. Name one: {both}."
                )
            if found:
                return found[0]
        known = some_of([self.handle(c) for c in reversed(self.checkpoints)]) or "none"
        wanted = f"checkpoint {choice}" if number is None else f"step {number}"
        raise SettingError(f"{self.location} has no {wanted}. Its steps: {known}.")


def checkpoint_at(reader: RunReader, name: str) -> str | None:
    """Returns the prefix of the folder's checkpoint that has, or has a file of, that very name."""
    file = names.parse_any_file_name(name)
    found = reader.find(file.prefix if file else name)
    return found.prefix if found and _is_checkpoint(reader, found) else None


def take_inventory(reader: RunReader, location: Location) -> RunView:
    if not location.bucket and os.path.isfile(location.path):
        raise NoRunError(f"{location} is a file. Give the folder that holds the checkpoints.")
    # Read before the listing, so that it cannot name a step that a running job added since.
    stored = reader.read_state()
    try:
        pages = list(reader.pages("", False))
    except NotFound as error:
        raise SettingError(f"{error}.") from error
    objects = [info for page in pages for info in page.objects]
    named = prefix_of(stored.state.latest) if stored.state else None
    found = [
        s for s in group_files(objects, named) if s.prefix == named or _is_checkpoint(reader, s)
    ]
    own = names.split_prefix(named or "")[0]
    weights = [s for s in found if s.basename == own or not _INPUT_PIPELINE.fullmatch(s.basename)]
    has_input_state = any(info.name.startswith(f"{names.STATE}_input") for info in objects)
    inputs = [s for s in found if s.basename != own and _INPUT_PIPELINE.fullmatch(s.basename)]
    found, inputs = (weights, inputs) if weights or has_input_state else (found, [])
    basename = _choose_basename("" if step_of(named or "") == names.NO_STEP else own, found)
    found = [
        s
        for s in found
        if s.has_data or s.index_file or s.prefix == named or s.is_step_of(basename)
    ]
    found.sort(key=lambda s: (s.is_step_of(basename), s.basename, s.step))
    if found and named is not None and step_of(named) < found[-1].step:
        again = reader.read_state()
        if again.state and prefix_of(again.state.latest) == found[-1].prefix:
            stored = again
    folders = sorted({folder for page in pages for folder in page.folders})
    size = sum(info.size for info in objects)
    return RunView(reader, location, stored, basename, found, folders, size, inputs)


def input_state_file(basename: str) -> str:
    """Returns the name of the state file that an input pipeline's hook keeps."""
    return f"{names.STATE}_{basename.rpartition('.')[0]}"


def _is_checkpoint(reader: RunReader, step: Checkpoint) -> bool:
    """Tells TensorFlow's files from other programs' that end in .index, .meta or .ckpt."""
    if step.is_v1:
        return (".ckpt" in step.prefix and names.META in step.files) or reader.is_tensorflows(step)
    is_lone_index = step.index_file and not step.has_data and ".ckpt" not in step.prefix
    return not is_lone_index or reader.is_tensorflows(step)


def _choose_basename(named: str, checkpoints: list[Checkpoint]) -> str:
    """Returns the state file's if it has steps here, else Estimator's, else the last written."""
    for basename in (named, names.DEFAULT_BASENAME):
        if any(one.is_step_of(basename) for one in checkpoints):
            return basename
    steps = [one for one in checkpoints if one.number is not None and one.has_data]
    return max(steps, key=lambda one: one.updated).basename if steps else names.DEFAULT_BASENAME
