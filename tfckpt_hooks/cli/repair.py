"""`tfckpt repair`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import Inventory, take_inventory
from tfckpt_hooks.cli.local_stage import find_stage
from tfckpt_hooks.cli.output import Report, some_of
from tfckpt_hooks.cli.state_check import find_seed, find_state_problem
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.log import logger
from tfckpt_hooks.publish import mend
from tfckpt_hooks.publish.ownership import despite_races, read_run_id
from tfckpt_hooks.publish.run import Run
from tfckpt_hooks.publish.survey import StoredStep, list_pins
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import NotFound


class Plan(NamedTuple):
    diagnosis: mend.Diagnosis
    latest: StoredStep
    problem: str | None  # With the state file as it is.
    disowned: list[int]  # Steps staged here, which a restart would add after the rollback.

    @property
    def moves_newer_steps(self) -> bool:
        return any(step.step > self.latest.step for step, _ in self.diagnosis.unsound)

    @property
    def changes_anything(self) -> bool:
        diagnosis = self.diagnosis
        return bool(self.problem or diagnosis.unsound or diagnosis.rolled_back or self.disowned)


@click.command(short_help="Rebuild the state file, or roll back to a step.")
@options.directory
@options.step("Roll back to this step, which must be whole.")
@options.yes
@options.staging_dir(must_exist=True)
@options.common(deadline="2m")
def repair(
    location: Location,
    step: int | None,
    yes: bool,
    staging_dir: Path,
    deadline: float,
    user_project: str | None,
) -> Report:
    """Make the state file name the newest whole step, or step N.

    Steps that are damaged or rolled back move under .tfckpt/aside/. Nothing is deleted. With
    --yes this takes the run over, which stops a job that is still saving to it.
    """
    with Connection(location, deadline, user_project) as connection:
        inventory = take_inventory(connection).require_run()
        seed = find_seed(connection, inventory) if step is None else None
        if seed:
            raise CheckpointError(f"{location} has no step of its own yet. It starts from {seed}.")
        staged = _staged_steps(connection, staging_dir)
        planner = _Planner(connection, step, [] if step is None else staged)
        try:
            plan = planner.plan(inventory)
        except NotFound:  # A running job replaced or deleted a step since the listing.
            plan = despite_races(lambda: planner.plan(take_inventory(connection)))
        pins = list_pins(connection.store)
        if staged and plan.moves_newer_steps and step is None and not plan.diagnosis.rolled_back:
            # They may be a staged step's parent, or on route "direct" its only shards.
            advice = (
                f"Still staged here: step {some_of(staged)}, which this repair could keep from "
                f"being published. Run `tfckpt push` first, or add --step {plan.latest.step} to "
                "give up what is staged."
            )
            if yes:
                raise CheckpointError(advice)
            logger.warning("%s", advice)
        applied = yes and plan.changes_anything
        if applied:
            run = connection.new_run()
            connection.take_over(run)
            plan = despite_races(lambda: _carry_out(connection, run, planner))
    return _report(location, plan, pins, applied)


class _Planner:
    """Plans twice, before and after the takeover, but reads an unchanged step only once."""

    def __init__(self, connection: Connection, roll_back_to: int | None, staged: list[int]) -> None:
        self.roll_back_to = roll_back_to
        self._connection = connection
        self._staged = staged
        self._findings: dict[str, tuple[StoredStep, list[str]]] = {}

    def plan(self, inventory: Inventory) -> Plan:
        store, target = self._connection.store, self.roll_back_to
        if target is not None:
            for _, problem in self._damaged([inventory.require_step(target)]):
                raise CheckpointError(
                    f"Step {target} is not whole: {problem}. Choose one that verify passes."
                )
        diagnosis = mend.diagnose(store, inventory.stored, inventory.steps, target)
        latest = diagnosis.newest
        if latest is None:
            detail = "".join(f" ({problem})" for _, problem in diagnosis.unsound[:1])
            raise CheckpointError(
                f"{inventory.location} has no whole step{detail}, so there is nothing to rebuild "
                "from. Put one back with `tfckpt push`, or start afresh in an empty model_dir."
            )
        if target is None:
            diagnosis = self._with_older_damage(diagnosis, inventory, latest)
        elif latest.step != target:
            raise CheckpointError(
                f"Step {target} is being moved aside by an unfinished rollback to step "
                f"{latest.step}. Run `tfckpt repair` without --step to finish that."
            )
        unsound = {step.prefix for step, _ in diagnosis.unsound}
        whole = {step.prefix for step in inventory.steps if step.has_all_files} - unsound
        fault = find_state_problem(inventory, whole) or _find_dead_entries(inventory, whole)
        return Plan(diagnosis, latest, fault, self._staged)

    def _with_older_damage(
        self, diagnosis: mend.Diagnosis, inventory: Inventory, latest: StoredStep
    ) -> mend.Diagnosis:
        """A restart minds only the newest step, but an eval of all steps trips over any."""
        retiring = inventory.retiring
        older = [s for s in inventory.steps if s.step < latest.step and s.prefix not in retiring]
        damaged = self._damaged(older)
        leaving = {step.prefix for step, _ in damaged}
        return diagnosis._replace(
            steps=[step for step in diagnosis.steps if step.prefix not in leaving],
            unsound=[*damaged, *reversed(diagnosis.unsound)],
        )

    def _damaged(self, steps: list[StoredStep]) -> list[tuple[StoredStep, str]]:
        known = self._findings
        changed = [s for s in steps if s.prefix not in known or known[s.prefix][0] != s]
        for step in changed:
            known[step.prefix] = (step, [])  # It stays so if the step is deleted meanwhile.
        known.update((f.step.prefix, f) for f in check_steps(self._connection, changed))
        findings = (known[step.prefix] for step in steps)
        return [(step, problems[0]) for step, problems in findings if problems]


def _staged_steps(connection: Connection, staging_dir: Path) -> list[int]:
    stage = find_stage(staging_dir, connection.location)
    if stage is None:
        return []
    run_id = read_run_id(connection.store)
    return [staged.save.step for staged in stage.sealed_steps() if staged.run_id == run_id]


def _find_dead_entries(inventory: Inventory, whole: set[str]) -> str | None:
    paths = inventory.stored.state.paths if inventory.stored.state else ()
    dead = [path for path in paths if mend.prefix_of(path) not in whole]
    return f"The state file lists what is gone or damaged: {some_of(dead)}." if dead else None


def _carry_out(connection: Connection, run: Run, planner: _Planner) -> Plan:
    # A job may have committed between the first plan and the takeover.
    stored = run.load_state()
    plan = planner.plan(take_inventory(connection)._replace(stored=stored))
    if plan.diagnosis.rolled_back or planner.roll_back_to is not None:
        run.ownership.begin_new_run()
    mend.mend_state(run, plan.diagnosis)
    mend.set_aside_unsound(run, plan.diagnosis, keep=set())
    return plan


def _report(location: Location, plan: Plan, pins: set[int], applied: bool) -> Report:
    def label(step: StoredStep) -> str:
        return f"step {step.step}{' (pinned)' if step.step in pins else ''}"

    diagnosis, pending = plan.diagnosis, plan.changes_anything and not applied
    actions = [f"make the state file name {plan.latest.prefix}"]
    actions += [f"move {label(s)} under {names.ASIDE}: {why}" for s, why in diagnosis.unsound]
    actions += [f"move {label(s)} under {names.ASIDE}: rolled back" for s in diagnosis.rolled_back]
    actions += [f"keep staged step {step} from being published" for step in plan.disowned]
    if applied or pending:
        lines = [plan.problem] if plan.problem else []
        lines += ["Done:" if applied else "Plan:", *(f"  {action}" for action in actions)]
    else:
        lines = [f"Nothing to repair: the state file names {plan.latest.prefix}, which is whole."]
    if pending:
        lines.append("Nothing was changed. Add --yes to do this; it stops a job that is running.")
    data = {
        "dir": str(location),
        "applied": applied,
        "latest": plan.latest.step,
        "problems": [plan.problem] if plan.problem else [],
        "damaged": [{"step": step.step, "problem": why} for step, why in diagnosis.unsound],
        "rolled_back": [step.step for step in diagnosis.rolled_back],
        "disowned": plan.disowned,
    }
    return Report(not pending, lines, data)
