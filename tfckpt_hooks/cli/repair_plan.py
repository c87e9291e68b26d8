"""What `tfckpt repair` would change."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.cli.output import some_of
from tfckpt_hooks.cli.state_check import StateCheck, check_state, repair_command
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.run.checkpoint import Checkpoint, family
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose, pointing_at, require_movable


class Plan(NamedTuple):
    inventory: Inventory
    diagnosis: Diagnosis  # Without a `newest`, the state file stays as it is.
    problem: str | None  # With the state file as it is.
    disowned: list[int]  # Steps staged here, which a restart would add after the rollback.

    @property
    def changes_latest(self) -> bool:
        return self.diagnosis.newest is not None and not self.diagnosis.state_names_newest

    @property
    def moves_newer_steps(self) -> bool:
        newest = self.diagnosis.newest
        return any(not newest or step.step > newest.step for step, _ in self.diagnosis.unsound)

    @property
    def changes_anything(self) -> bool:
        moves = self.diagnosis.unsound or self.diagnosis.rolled_back
        return bool(self.problem or self.changes_latest or moves or self.disowned)


def make_plan(
    connection: Connection, inventory: Inventory, choice: str | None, staged: list[int]
) -> Plan:
    """Without a `choice`, what the state file names stays the latest, if it loads."""
    retiring = inventory.retiring
    chosen = None if choice is None else inventory.require(choice)
    examined = (
        [chosen] if chosen else [c for c in inventory.checkpoints if c.prefix not in retiring]
    )
    findings = check_steps(
        connection, examined, latest=chosen.prefix if chosen else inventory.latest_prefix
    )
    damaged = [(step, verdict.problems[0]) for step, verdict in findings if verdict.problems]
    whole = {c.prefix for c in inventory.checkpoints if c.has_all_files}
    whole -= {step.prefix for step, verdict in findings if not verdict.may_load}
    check = check_state(connection.examiner, inventory)
    if chosen:
        diagnosis = _go_to(connection, inventory, chosen, check)
    else:
        diagnosis = _stay(connection, inventory, check, whole, damaged)
        leaving = {step.prefix for step in diagnosis.rolled_back}
        diagnosis = diagnosis._replace(unsound=[d for d in damaged if d[0].prefix not in leaving])
    require_movable(diagnosis, connection.store.url(""))
    dead = _find_dead_entries(connection, inventory, whole) if diagnosis.newest else None
    return Plan(inventory, diagnosis, check.problem or dead, staged)


def _go_to(
    connection: Connection, inventory: Inventory, chosen: Checkpoint, check: StateCheck
) -> Diagnosis:
    verdict, stored = connection.examiner.examine(chosen), inventory.stored
    if not verdict.may_load:
        raise CheckpointError(
            f"{chosen.prefix} is not whole: {verdict.objection}. Choose one that verify passes."
        )
    steps = family(inventory.checkpoints, chosen.basename)
    if chosen not in steps or chosen.is_v1 or verdict.global_step not in (None, chosen.step):
        return pointing_at(stored, steps, chosen)._replace(named=check.named)
    diagnosis = diagnose(
        connection.examiner, stored, steps, chosen.basename, chosen.step, adopt=False
    )
    if diagnosis.newest != chosen:
        raise CheckpointError(
            f"Step {chosen.step} is being moved aside by an unfinished rollback. Run "
            "`tfckpt repair` without --step to finish that."
        )
    return diagnosis._replace(named=check.named)


def _stay(
    connection: Connection,
    inventory: Inventory,
    check: StateCheck,
    whole: set[str],
    damaged: list[tuple[Checkpoint, str]],
) -> Diagnosis:
    stored, named = inventory.stored, check.named
    diagnosis = diagnose(
        connection.examiner, stored, inventory.steps, inventory.basename, adopt=False
    )
    if diagnosis.newest:
        return diagnosis
    if named and named.is_here and named.checkpoint and named.verdict.may_load:
        steps = family(inventory.checkpoints, named.checkpoint.basename)
        return pointing_at(stored, steps, named.checkpoint)
    if not check.problem and (named or whole):
        return diagnosis
    command = repair_command(inventory, check, whole)
    if command and "--step" not in command and inventory.checkpoints:
        command += f" --step {inventory.handle(inventory.checkpoints[-1])}"
    if command and whole:
        raise CheckpointError(f"{check.problem} Choose what it should name, as in: {command}")
    detail = "".join(
        f" ({why})" for why in [check.problem or "", *(why for _, why in damaged)][-1:] if why
    )
    raise CheckpointError(
        f"{inventory.location} has no whole step{detail}, so there is nothing to rebuild "
        "from. Put one back with `tfckpt push`, or start afresh in an empty model_dir."
    )


def _find_dead_entries(connection: Connection, inventory: Inventory, whole: set[str]) -> str | None:
    paths = inventory.stored.state.paths if inventory.stored.state else ()
    dead = [
        path
        for path in paths
        if names.prefix_of(path) not in whole and connection.examiner.other_folder(path) is None
    ]
    return f"The state file lists what is gone or damaged: {some_of(dead)}." if dead else None
