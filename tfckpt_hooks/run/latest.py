"""Says which checkpoint TensorFlow would load from a folder, or why it would load none."""

from __future__ import annotations

import enum
from typing import NamedTuple, Sequence

from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState
from tfckpt_hooks.run.reader import RunReader, StateTarget
from tfckpt_hooks.run.small_objects import despite_races


class StateFault(enum.Enum):
    """What is wrong with a state file. Each value ends a sentence that begins with that file."""

    UNUSABLE = "cannot be used: {why}"
    BYTE_ORDER_MARK = "begins with a byte-order mark, which TensorFlow cannot read"
    IN_ROLLBACK = "records a rollback that was not finished"
    MISSING = "names {named}, which is not here"
    MISSING_ELSEWHERE = "names {named}, which is not there, nor here"
    DAMAGED = "names {named}, which is not whole: {why}"
    REFUSED = "names {named}, which cannot be loaded: {why}"
    COPIED = "names {named}, in another folder, as if the run was copied"
    URL = "names {named}, and TensorFlow cannot follow a URL there"


class Latest(NamedTuple):
    """A run's latest checkpoint. With neither `target` nor `fault`, it has none yet."""

    stored: StoredState
    target: StateTarget | None
    fault: StateFault | None

    @property
    def problem(self) -> str | None:
        named = self.stored.state and self.stored.state.latest
        why = self.target.verdict.objection if self.target else self.stored.problem
        return self.fault and f"The state file {self.fault.value.format(named=named, why=why)}."

    @property
    def may_load(self) -> bool:
        """Whether the weights are sound, whatever is wrong with the way they are named."""
        return self.target.verdict.may_load if self.target else not self.fault

    @property
    def elsewhere(self) -> str | None:
        """The checkpoint in another folder that the run starts from, as in fine-tuning."""
        return self.target.path if self.target and not self.target.is_here else None


def find_latest(reader: RunReader, stored: StoredState, found: Sequence[Checkpoint]) -> Latest:
    """Judges a state file, given the checkpoints that a listing has `found`."""
    state, fault = stored.state, None
    if state is None:
        # A checkpoint without a number is loaded by its name, and often comes without one.
        is_needed = stored.info or any(one.number is not None for one in found)
        return Latest(stored, None, StateFault.UNUSABLE if is_needed else None)
    listed = iter([found])  # If a job has retired it since, it is looked up anew.
    target = despite_races(lambda: reader.locate(state.latest, next(listed, ())))
    if stored.has_byte_order_mark:
        fault = StateFault.BYTE_ORDER_MARK
    elif state.discarding:
        fault = StateFault.IN_ROLLBACK
    elif target.checkpoint is None and not target.verdict.may_load:
        fault = StateFault.MISSING if target.is_here else StateFault.MISSING_ELSEWHERE
    elif not target.verdict.may_load:
        fault = StateFault.REFUSED if target.verdict.refused else StateFault.DAMAGED
    elif target.is_here and reader.other_folder(state.latest):
        fault = StateFault.COPIED
    elif target.is_here and "://" in state.latest:
        fault = StateFault.URL
    return Latest(stored, target, fault)
