"""What a DIR holds, from its listing and its state file."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.output import some_of
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.mend import prefix_of
from tfckpt_hooks.publish.run import step_of
from tfckpt_hooks.publish.survey import StoredState, StoredStep, group_steps, read_state
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import NotFound

# What CheckpointInputPipelineHook saves: an iterator's place, under a state file of its own.
_INPUT_PIPELINE = re.compile(r"input(_\w+_[0-9]+)?\.ckpt")
STOCK_TEMP_FOLDER = re.compile(r"[^/]+-[0-9]+_temp(_[0-9a-f-]+)?/")


class Inventory(NamedTuple):
    location: Location
    stored: StoredState
    basename: str
    steps: list[StoredStep]  # Of that basename, oldest first.
    other_basenames: list[str]
    folders: list[str]

    @property
    def latest_prefix(self) -> str | None:
        return prefix_of(self.stored.state.latest) if self.stored.state else None

    @property
    def retiring(self) -> set[str]:
        """Steps that a job is deleting, so it is no fault if they lack files."""
        return {prefix for prefix, _ in self.stored.state.retiring} if self.stored.state else set()

    def require_run(self) -> Inventory:
        traces = (name == names.OURS or STOCK_TEMP_FOLDER.fullmatch(name) for name in self.folders)
        if self.steps or self.stored.info or any(traces):
            return self
        location = self.location
        if names.parse_prefix(location.path.rstrip("/")) and not self.folders:
            remedy = "If that names a checkpoint, give the folder that holds it."
        elif self.folders:
            remedy = f"Give the run's model_dir. Folders there: {some_of(self.folders)}"
        else:
            remedy = "Check the spelling: it should be the run's model_dir."
        exists = location.bucket or os.path.isdir(location.path)
        problem = "holds no checkpoints" if exists else "does not exist"
        raise SettingError(f"{location} {problem}. {remedy}")

    def require_step(self, number: int) -> StoredStep:
        for step in self.steps:
            if step.step == number:
                return step
        known = some_of([step.step for step in reversed(self.steps)]) or "none"
        raise SettingError(f"{self.location} has no step {number}. Its steps: {known}.")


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
    found = group_steps(info for page in pages for info in page.objects)
    found = [step for step in found if not _INPUT_PIPELINE.fullmatch(step.basename)]
    basename = _choose_basename(stored, found)
    steps = [step for step in found if step.basename == basename]
    if steps and stored.state and step_of(stored.state.latest) < steps[-1].step:
        again = read_state(store)
        if again.state and prefix_of(again.state.latest) == steps[-1].prefix:
            stored = again
    others = sorted({step.basename for step in found} - {basename})
    folders = sorted({folder for page in pages for folder in page.folders})
    return Inventory(location, stored, basename, steps, others, folders)


def size_of(step: StoredStep) -> int:
    return sum(info.size for info in step.files.values())


def updated_at(step: StoredStep) -> float:
    return max(info.updated for info in step.files.values())


def _choose_basename(stored: StoredState, steps: list[StoredStep]) -> str:
    """The state file's if it has steps here, else Estimator's, else the one written last."""
    named = names.parse_prefix(stored.state.latest) if stored.state else None
    present = {step.basename for step in steps}
    if named and named.basename in present:
        return named.basename
    if names.DEFAULT_BASENAME in present or not steps:
        return names.DEFAULT_BASENAME
    return max(steps, key=updated_at).basename
