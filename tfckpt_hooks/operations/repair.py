"""Mends a state file, or makes it name a chosen checkpoint. Nothing is deleted."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.results import OnProgress, RepairPlan
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.operations.verify import describe_verdict, examine_all
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.publish.recovery import lost_run_id, run_id_of
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, family
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose, pointing_at, require_movable
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.run.inventory import Inventory, StateCheck, check_state, take_inventory
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.writer import RunWriter, take_over
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection


class _Findings(NamedTuple):
    inventory: Inventory
    diagnosis: Diagnosis  # Without a `newest`, the state file stays as it is.
    problem: str | None  # With the state file as it is.


@dataclasses.dataclass(eq=False)
class Repair:
    """Without a `choice`, what the state file names stays the latest, if it loads."""

    _connection: Connection
    _reader: RunReader
    _stage: Stage | None
    _choice: str | None

    def plan(self, progress: OnProgress) -> RepairPlan:
        plan, guard = self._plan(progress), JobGuard(self._connection, self._stage)
        live = guard.describe_live_job() if plan.actions and not plan.obstacle else None
        obstacle = f"{live} This would stop it, so it also needs --stop-job."
        return dataclasses.replace(plan, obstacle=obstacle) if live else plan

    def _plan(self, progress: OnProgress) -> RepairPlan:
        # A running job may replace or delete a checkpoint between the listing and its check.
        return self._describe(despite_races(lambda: self._examine(progress)), self._staged_steps())

    def _apply(self, progress: OnProgress, stop_job: bool) -> RepairPlan:
        plan = self._plan(progress)  # The one that the caller holds may be old.
        if plan.obstacle:
            raise CheckpointError(plan.obstacle)
        if not plan.actions:
            return plan
        reader, connection = self._reader, self._connection
        with JobGuard(connection, self._stage, stop_job).taking_over():
            writer = take_over(reader, connection, lambda: lost_run_id(reader, self._stage))
        findings = despite_races(lambda: self._carry_out(writer, progress))
        return self._describe(findings, list(plan.disowned), applied=True)

    def _carry_out(self, writer: RunWriter, progress: OnProgress) -> _Findings:
        # A job may have committed before the takeover.
        findings = self._examine(progress, writer.load_state())
        if findings.diagnosis.rolled_back or self._choice is not None:
            writer.ownership.begin_new_run()
        writer.repair_state(findings.diagnosis, ordered=True)
        writer.set_aside_damaged(findings.diagnosis)
        return findings

    def _staged_steps(self) -> list[int]:
        sealed = self._stage.sealed_steps() if self._stage else []
        run_id = run_id_of(self._reader, self._stage) if self._stage and sealed else ""
        return [staged.save.step for staged in sealed if staged.run_id == run_id]

    def _examine(self, progress: OnProgress, stored: StoredState | None = None) -> _Findings:
        reader, inventory = self._reader, take_inventory(self._reader, self._connection.location)
        inventory = inventory._replace(stored=stored) if stored else inventory.require_run()
        chosen = None if self._choice is None else inventory.require(self._choice)
        retiring = inventory.retiring
        kept = [one for one in inventory.checkpoints if one.prefix not in retiring]
        latest = chosen.prefix if chosen else inventory.latest_prefix
        examined = [chosen] if chosen else kept
        findings = examine_all(self._connection, reader, examined, progress, latest=latest)
        damaged = [(one, verdict.problems[0]) for one, verdict in findings if verdict.problems]
        whole = {one.prefix for one in inventory.checkpoints if one.has_all_files}
        whole -= {one.prefix for one, verdict in findings if not verdict.may_load}
        check = check_state(reader, inventory)
        if chosen:
            diagnosis = _go_to(reader, inventory, chosen)._replace(named=check.named)
        else:
            diagnosis = _stay(reader, inventory, check, whole, [why for _, why in damaged])
            leaving = {one.prefix for one in diagnosis.rolled_back}
            unsound = [(one, why) for one, why in damaged if one.prefix not in leaving]
            diagnosis = diagnosis._replace(unsound=unsound)
        require_movable(diagnosis, reader.url(""))
        dead = _find_dead_entries(reader, inventory, whole) if diagnosis.newest else None
        return _Findings(inventory, diagnosis, check.problem or dead)

    def _describe(
        self, findings: _Findings, staged: list[int], applied: bool = False
    ) -> RepairPlan:
        (inventory, diagnosis, problem), pins = findings, self._reader.pins()
        newest, state, named = diagnosis.newest, inventory.state, diagnosis.named

        def moving(one: Checkpoint) -> str:
            pinned = " (pinned)" if one.prefix in pins else ""
            return f"move {inventory.label(one)}{pinned} under {names.ASIDE}"

        disowned = [] if self._choice is None else staged
        actions = [f"{moving(one)}: {why}" for one, why in diagnosis.unsound]
        actions += [f"{moving(one)}: rolled back" for one in diagnosis.rolled_back]
        actions += [f"keep step {step}, which is staged, from being committed" for step in disowned]
        if newest and (actions or problem or applied or not diagnosis.state_names_newest):
            actions.insert(0, f"make the state file name {newest.prefix}")
        return RepairPlan(
            latest_step=newest.number if newest else None,
            latest_name=newest.prefix if newest else state.latest if state else None,
            unchecked=named.verdict.unknown if named else None,
            problems=(problem,) if problem else (),
            damaged=tuple(
                describe_verdict(inventory, one, Verdict([why])) for one, why in diagnosis.unsound
            ),
            rolled_back=tuple(one.step for one in diagnosis.rolled_back),
            disowned=tuple(disowned),
            actions=tuple(actions),
            obstacle=_find_obstacle(findings, staged) if self._choice is None else None,
            applied=applied,
            _apply=self._apply,
        )


def _find_obstacle(findings: _Findings, staged: list[int]) -> str | None:
    """What would move may be a staged step's parent, or on route "direct" its only shards."""
    inventory, diagnosis, _ = findings
    newest = diagnosis.newest
    moves_newer = any(not newest or one.step > newest.step for one, _ in diagnosis.unsound)
    if not staged or not moves_newer or diagnosis.rolled_back:
        return None
    way = f", or add --step {inventory.handle(newest)} to give up what is staged" if newest else ""
    return (
        f"Still staged here: step {some_of(staged)}, which this repair could keep from being "
        f"committed. Run `tfckpt push` first{way}."
    )


def _go_to(reader: RunReader, inventory: Inventory, chosen: Checkpoint) -> Diagnosis:
    verdict, stored = reader.examine(chosen), inventory.stored
    if not verdict.may_load:
        raise CheckpointError(
            f"{chosen.prefix} is not whole: {verdict.objection}. Choose one that verify passes."
        )
    steps = family(inventory.checkpoints, chosen.basename)
    if chosen not in steps or chosen.is_v1 or verdict.global_step not in (None, chosen.step):
        return pointing_at(stored, steps, chosen)
    steps = [one for one in steps if one.step != chosen.step or one == chosen]
    diagnosis = diagnose(reader, stored, steps, chosen.basename, chosen.step, adopt=False)
    if diagnosis.newest != chosen:
        raise CheckpointError(
            f"Step {chosen.step} is being moved aside by an unfinished rollback. Run "
            "`tfckpt repair` without --step to finish that."
        )
    return diagnosis


def _stay(
    reader: RunReader, inventory: Inventory, check: StateCheck, whole: set[str], damage: list[str]
) -> Diagnosis:
    stored, named = inventory.stored, check.named
    diagnosis = diagnose(reader, stored, inventory.steps, inventory.basename, adopt=False)
    if diagnosis.newest:
        return diagnosis
    if named and named.is_here and named.checkpoint and check.may_load:
        steps = family(inventory.checkpoints, named.checkpoint.basename)
        return pointing_at(stored, steps, named.checkpoint)
    if not check.problem and (named or whole):
        return diagnosis
    command = check.remedy(inventory, whole)
    if command and "--step" not in command and inventory.checkpoints:
        command += f" --step {inventory.handle(inventory.checkpoints[-1])}"
    if command and whole:
        raise CheckpointError(f"{check.problem} Choose what it should name, as in: {command}")
    why = damage[-1] if damage else check.problem
    raise CheckpointError(
        f"{inventory.location} has no whole checkpoint{f' ({why})' if why else ''}, so there is "
        "nothing to rebuild from. Put one back with `tfckpt push`, or start in an empty model_dir."
    )


def _find_dead_entries(reader: RunReader, inventory: Inventory, whole: set[str]) -> str | None:
    paths = inventory.state.paths if inventory.state else ()
    dead = [p for p in paths if names.prefix_of(p) not in whole and not reader.other_folder(p)]
    return f"The state file lists what is gone or damaged: {some_of(dead)}." if dead else None
