"""What a DIR holds, from its listing and its state file."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.output import some_of
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, family, group_steps, read_state
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import NotFound

# What CheckpointInputPipelineHook saves: an iterator's place, under a state file of its own.
_INPUT_PIPELINE = re.compile(r"input(_\w+_[0-9]+)?\.ckpt")
_STOCK_TEMP_FOLDER = re.compile(r"([^/]+)_temp(_[0-9a-f-]+)?/")


class Inventory(NamedTuple):
    location: Location
    stored: StoredState
    basename: str  # Of the checkpoints that a bare number means.
    checkpoints: list[Checkpoint]  # That family's last, and each family oldest first.
    folders: list[str]
    size: int  # Of the objects outside those folders.

    @property
    def steps(self) -> list[Checkpoint]:
        return family(self.checkpoints, self.basename)

    @property
    def latest_prefix(self) -> str | None:
        return prefix_of(self.stored.state.latest) if self.stored.state else None

    @property
    def retiring(self) -> set[str]:
        """Steps that a job is deleting, so it is no fault if they lack files."""
        state = self.stored.state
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
        raise SettingError(f"{location} {problem}. {remedy}")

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


def take_inventory(connection: Connection) -> Inventory:
    location, store = connection.location, connection.store
    if not location.bucket and os.path.isfile(location.path):
        raise SettingError(f"{location} is a file. Give the folder that holds the checkpoints.")
    # Read before the listing, so that it cannot name a step that a running job added since.
    stored = read_state(store)
    try:
        pages = list(store.pages("", recursive=False))
    except NotFound as error:
        raise SettingError(f"{error}.") from error
    objects = [info for page in pages for info in page.objects]
    named = prefix_of(stored.state.latest) if stored.state else None
    found = [
        step
        for step in group_steps(objects, named)
        if step.prefix == named or not _INPUT_PIPELINE.fullmatch(step.basename)
    ]
    basename = _choose_basename(stored, found)
    # Other programs also write files that end in .index or .meta.
    found = [
        step
        for step in found
        if step.has_data or step.prefix == named or family([step], basename) or _is_lone_index(step)
    ]
    found.sort(key=lambda s: (bool(family([s], basename)), s.basename, s.step))
    if found and named is not None and step_of(named) < found[-1].step:
        again = read_state(store)
        if again.state and prefix_of(again.state.latest) == found[-1].prefix:
            stored = again
    folders = sorted({folder for page in pages for folder in page.folders})
    return Inventory(location, stored, basename, found, folders, sum(i.size for i in objects))


def number_of(checkpoint: Checkpoint) -> int | None:
    """For JSON."""
    return None if checkpoint.step == names.NO_STEP else checkpoint.step


def _is_lone_index(step: Checkpoint) -> bool:
    return step.index_file is not None and (".ckpt" in step.prefix or names.META in step.files)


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
