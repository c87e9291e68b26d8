"""`tfckpt repair`."""

from __future__ import annotations

from pathlib import Path

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import number_of, take_inventory
from tfckpt_hooks.cli.local_stage import find_stage
from tfckpt_hooks.cli.output import Report, some_of
from tfckpt_hooks.cli.repair_plan import Plan, make_plan
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.recovery import run_id_of
from tfckpt_hooks.run import mend
from tfckpt_hooks.run.checkpoint import Checkpoint, Pins
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.location import Location


@click.command(short_help="Rebuild the state file, or roll back to a step.")
@options.directory
@options.step("Make this checkpoint the latest. It must be whole.")
@options.yes
@options.staging_dir(must_exist=True)
@options.common(deadline="2m")
def repair(
    location: Location,
    step: str | None,
    yes: bool,
    staging_dir: Path,
    deadline: float,
    user_project: str | None,
) -> Report:
    """Mend a state file that TensorFlow cannot load from, or make it name checkpoint N.

    Steps that are damaged or rolled back move under .tfckpt/aside/. Nothing is deleted. With
    --yes this takes the run over, which stops a job that is still saving to it.
    """
    stage = find_stage(staging_dir, location)
    with Connection(location, deadline, user_project) as connection:
        staged = _staged_steps(connection, stage)
        disowned = [] if step is None else staged
        # A running job may replace or delete a step between the listing and its check.
        plan = despite_races(
            lambda: make_plan(connection, take_inventory(connection).require_run(), step, disowned)
        )
        pins = Pins(connection.store)
        if staged and plan.moves_newer_steps and step is None and not plan.diagnosis.rolled_back:
            _warn_of_staged_steps(plan, staged, refuse=yes)
        applied = yes and plan.changes_anything
        if applied:
            run = connection.new_run()
            connection.take_over(run, stage)
            plan = despite_races(lambda: _carry_out(connection, run, step, disowned))
    return _report(plan, pins, applied)


def _staged_steps(connection: Connection, stage: Stage | None) -> list[int]:
    sealed = stage.sealed_steps() if stage else []
    run_id = run_id_of(connection.store, stage) if stage and sealed else ""
    return [staged.save.step for staged in sealed if staged.run_id == run_id]


def _warn_of_staged_steps(plan: Plan, staged: list[int], refuse: bool) -> None:
    """What would move may be a staged step's parent, or on route "direct" its only shards."""
    advice = (
        f"Still staged here: step {some_of(staged)}, which this repair could keep from being "
        "published. Run `tfckpt push` first"
    )
    if plan.diagnosis.newest:
        handle = plan.inventory.handle(plan.diagnosis.newest)
        advice += f", or add --step {handle} to give up what is staged"
    if refuse:
        raise CheckpointError(advice)
    logger.warning("%s.", advice)


def _carry_out(
    connection: Connection, run: RunWriter, choice: str | None, disowned: list[int]
) -> Plan:
    # A job may have committed between the first plan and the takeover.
    stored = run.load_state()
    plan = make_plan(
        connection, take_inventory(connection)._replace(stored=stored), choice, disowned
    )
    if plan.diagnosis.rolled_back or choice is not None:
        run.ownership.begin_new_run()
    mend.mend_state(run, plan.diagnosis, ordered=True)
    mend.set_aside_unsound(run, plan.diagnosis, keep=set())
    return plan


def _report(plan: Plan, pins: Pins, applied: bool) -> Report:
    def moving(step: Checkpoint) -> str:
        pinned = " (pinned)" if step.prefix in pins else ""
        return f"move {plan.inventory.label(step)}{pinned} under {names.ASIDE}"

    diagnosis, pending = plan.diagnosis, plan.changes_anything and not applied
    newest, state = diagnosis.newest, diagnosis.stored.state
    latest = newest.prefix if newest else state.latest if state else None
    actions = [f"make the state file name {latest}"] if newest else []
    actions += [f"{moving(step)}: {why}" for step, why in diagnosis.unsound]
    actions += [f"{moving(step)}: rolled back" for step in diagnosis.rolled_back]
    actions += [f"keep staged step {step} from being published" for step in plan.disowned]
    if applied or pending:
        lines = [plan.problem] if plan.problem else []
        lines += ["Done:" if applied else "Plan:", *(f"  {action}" for action in actions)]
    elif latest is None:
        lines = ["Nothing to repair: these checkpoints are loaded by name, without a state file."]
    else:
        unknown = diagnosis.named and diagnosis.named.verdict.unknown
        lines = [
            f"Nothing to repair: the state file names {latest}"
            + (f", and {unknown}." if unknown else ", which is whole.")
        ]
    if pending:
        lines.append("Nothing was changed. Add --yes to do this; it stops a job that is running.")
    data = {
        "dir": str(plan.inventory.location),
        "applied": applied,
        "latest": number_of(newest) if newest else None,
        "latest_name": latest,
        "problems": [plan.problem] if plan.problem else [],
        "damaged": [
            {"step": number_of(step), "prefix": step.prefix, "problem": why}
            for step, why in diagnosis.unsound
        ],
        "rolled_back": [step.step for step in diagnosis.rolled_back],
        "disowned": plan.disowned,
    }
    return Report(not pending, lines, data)
