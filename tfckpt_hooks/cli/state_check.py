"""Whether TensorFlow, reading a run's state file, would find a checkpoint to load."""

from __future__ import annotations

import shlex
from typing import Collection, NamedTuple

from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.reader import Examiner, Named


class StateCheck(NamedTuple):
    named: Named | None
    problem: str | None

    @property
    def elsewhere(self) -> str | None:
        """The checkpoint in another folder that the run starts from, as in fine-tuning."""
        return self.named.path if self.named and not self.named.is_here else None


def check_state(examiner: Examiner, inventory: Inventory) -> StateCheck:
    stored, state = inventory.stored, inventory.stored.state
    if state is None:
        # A checkpoint without a number is loaded by its name, and often comes without one.
        harmless = stored.info is None and not inventory.steps
        return StateCheck(
            None, None if harmless else f"The state file cannot be used: {stored.problem}."
        )
    listed = iter([inventory.checkpoints])  # If a job has retired it since, it is looked up anew.
    named = despite_races(lambda: examiner.locate(state.latest, next(listed, ())))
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
    elif named.is_here and examiner.other_folder(state.latest):
        problem = f"The state file names {state.latest}, in another folder. Was the run copied?"
    return StateCheck(named, problem)


def repair_command(inventory: Inventory, check: StateCheck, whole: Collection[str]) -> str | None:
    """One that will work, given the prefixes of the `whole` checkpoints; or None."""
    command, verdict = (
        ["tfckpt", "repair", str(inventory.location)],
        check.named and check.named.verdict,
    )
    usable = [checkpoint for checkpoint in inventory.checkpoints if checkpoint.prefix in whole]
    has_start = verdict.may_load if verdict else not check.problem
    has_fallback = any(step.prefix in whole for step in inventory.steps)
    if has_start or (has_fallback and not (verdict and verdict.refused)):
        return shlex.join(command)
    return shlex.join([*command, "--step", inventory.handle(usable[-1])]) if usable else None
