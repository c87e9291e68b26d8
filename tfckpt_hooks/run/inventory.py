"""Every checkpoint in a folder, and whether TensorFlow would find one to load there."""

from __future__ import annotations

import os
import re
from typing import Collection, NamedTuple

from tfckpt_hooks.errors import NotFound, SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.checkpoint import Checkpoint, Pins, StoredState, family, group_files
from tfckpt_hooks.run.diagnosis import repair_command
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.reader import Named, RunReader
from tfckpt_hooks.storage.location import Location

# What CheckpointInputPipelineHook saves: an iterator's place, under a state file of its own.
_INPUT_PIPELINE = re.compile(r"input(_\w+_[0-9]+)?\.ckpt")
_STOCK_TEMP_FOLDER = re.compile(r"([^/]+)_temp(_[0-9a-f-]+)?/")


class NoRunError(SettingError):
    """The path is no folder of checkpoints. It may be the path of one checkpoint."""


class Inventory(NamedTuple):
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
        """Steps that a job is deleting, so it is no fault if they lack files."""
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

    def handle(self, checkpoint: Checkpoint) -> str:
        """What to type for it after --step."""
        usual = checkpoint.basename == self.basename and checkpoint.step != names.NO_STEP
        return str(checkpoint.step) if usual else checkpoint.prefix

    def label(self, checkpoint: Checkpoint) -> str:
        handle = self.handle(checkpoint)
        return handle if handle == checkpoint.prefix else f"step {handle}"

    def pin_names(self, checkpoint: Checkpoint) -> set[str]:
        """A bare number belongs to the main family, if that has it."""
        taken = any(s.step == checkpoint.step and s != checkpoint for s in self.steps)
        return {checkpoint.prefix} if taken else {checkpoint.prefix, str(checkpoint.step)}

    def is_pinned(self, checkpoint: Checkpoint, pins: Pins) -> bool:
        return checkpoint.prefix in pins and pins.any_of(self.pin_names(checkpoint))

    def require_run(self) -> Inventory:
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
        """By its number, its name, or the name of one of its files."""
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


class StateCheck(NamedTuple):
    named: Named | None
    problem: str | None

    @property
    def elsewhere(self) -> str | None:
        """The checkpoint in another folder that the run starts from, as in fine-tuning."""
        return self.named.path if self.named and not self.named.is_here else None

    @property
    def may_load(self) -> bool:
        return self.named.verdict.may_load if self.named else not self.problem

    @property
    def unknown(self) -> str | None:
        return self.named.verdict.unknown if self.named else None

    def remedy(self, inventory: Inventory, whole: Collection[str]) -> str | None:
        """A command that will work, given the prefixes of the `whole` checkpoints."""
        usable = [checkpoint for checkpoint in inventory.checkpoints if checkpoint.prefix in whole]
        has_fallback = any(step.prefix in whole for step in inventory.steps)
        folder, refused = str(inventory.location), self.named and self.named.verdict.refused
        if self.may_load or (has_fallback and not refused):
            return repair_command(folder)
        return repair_command(folder, inventory.handle(usable[-1])) if usable else None


def checkpoint_at(reader: RunReader, name: str) -> str | None:
    """Returns the prefix of the folder's checkpoint that has, or has a file of, that very name."""
    file = names.parse_any_file_name(name)
    found = reader.find(file.prefix if file else name)
    return found.prefix if found and _is_checkpoint(reader, found) else None


def take_inventory(reader: RunReader, location: Location) -> Inventory:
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
    basename = _choose_basename(stored, found)
    found = [
        s for s in found if s.has_data or s.index_file or s.prefix == named or family([s], basename)
    ]
    found.sort(key=lambda s: (bool(family([s], basename)), s.basename, s.step))
    if found and named is not None and step_of(named) < found[-1].step:
        again = reader.read_state()
        if again.state and prefix_of(again.state.latest) == found[-1].prefix:
            stored = again
    folders = sorted({folder for page in pages for folder in page.folders})
    size = sum(info.size for info in objects)
    return Inventory(location, stored, basename, found, folders, size, inputs)


def input_state_file(basename: str) -> str:
    """Returns the name of the state file that an input pipeline's hook keeps."""
    return f"{names.STATE}_{basename.rpartition('.')[0]}"


def check_state(reader: RunReader, inventory: Inventory) -> StateCheck:
    stored, state = inventory.stored, inventory.state
    if state is None:
        # A checkpoint without a number is loaded by its name, and often comes without one.
        harmless = stored.info is None and not inventory.steps
        return StateCheck(
            None, None if harmless else f"The state file cannot be used: {stored.problem}."
        )
    listed = iter([inventory.checkpoints])  # If a job has retired it since, it is looked up anew.
    named = despite_races(lambda: reader.locate(state.latest, next(listed, ())))
    problem = None
    if stored.has_byte_order_mark:
        problem = "The state file begins with a byte-order mark, which TensorFlow cannot read."
    elif state.discarding:
        problem = "The state file records a rollback that was not finished."
    elif named.checkpoint is None and not named.verdict.may_load:
        where = "here" if named.is_here else "there, nor here"
        problem = f"The state file names {state.latest}, which is not {where}."
    elif not named.verdict.may_load:
        what = "cannot be loaded" if named.verdict.refused else "is not whole"
        problem = f"The state file names {state.latest}, which {what}: {named.verdict.objection}."
    elif named.is_here and reader.other_folder(state.latest):
        problem = f"The state file names {state.latest}, in another folder. Was the run copied?"
    elif named.is_here and "://" in state.latest:
        problem = f"The state file names {state.latest}, and TensorFlow cannot follow a URL there."
    return StateCheck(named, problem)


def _is_checkpoint(reader: RunReader, step: Checkpoint) -> bool:
    """Other programs also write files that end in .index, .meta or .ckpt."""
    if step.is_v1:
        return (".ckpt" in step.prefix and names.META in step.files) or reader.is_tensorflows(step)
    is_lone_index = step.index_file and not step.has_data and ".ckpt" not in step.prefix
    return not is_lone_index or reader.is_tensorflows(step)


def _choose_basename(stored: StoredState, checkpoints: list[Checkpoint]) -> str:
    """The state file's if it has steps here, else Estimator's, else the one written last."""
    named = names.parse_prefix(stored.state.latest) if stored.state else None
    steps = [step for step in checkpoints if step.step != names.NO_STEP]
    present = {step.basename for step in steps}
    if named and named.basename in present:
        return named.basename
    with_data = [step for step in steps if step.has_data]
    if names.DEFAULT_BASENAME in present or not with_data:
        return names.DEFAULT_BASENAME
    return max(with_data, key=lambda step: step.updated).basename
