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
from tfckpt_hooks.publish.leftovers import lost_run_id, run_id_of
from tfckpt_hooks.run.checkpoint import Checkpoint, StoredState, family
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose, require_movable
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.run.inventory import RunView, take_inventory
from tfckpt_hooks.run.latest import Latest
from tfckpt_hooks.run.reader import reader_of
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.run.writer import RunWriter, take_over
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection


class _Findings(NamedTuple):
    view: RunView
    diagnosis: Diagnosis  # Without a `newest`, the state file stays as it is.
    problem: str | None  # With the state file as it is.


@dataclasses.dataclass(eq=False)
class Repair:
    """Plans and mends a run's state file. Without a `choice`, its latest stays, if that loads."""

    _connection: Connection
    _stage: Stage | None
    _choice: str | None

    def __post_init__(self) -> None:
        self._reader = reader_of(self._connection)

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
        reader, view = self._reader, take_inventory(self._reader, self._connection.location)
        view = view._replace(stored=stored) if stored else view.require_run()
        chosen = None if self._choice is None else view.require(self._choice)
        retiring = view.retiring
        kept = [one for one in view.checkpoints if one.prefix not in retiring]
        named = chosen.prefix if chosen else view.latest_prefix
        examined = [chosen] if chosen else kept
        findings = examine_all(self._connection, reader, examined, progress, latest=named)
        damaged = [(one, verdict.problems[0]) for one, verdict in findings if verdict.problems]
        whole = {one.prefix for one in view.checkpoints if one.has_all_files}
        whole -= {one.prefix for one, verdict in findings if not verdict.may_load}
        latest = view.latest()
        if chosen:
            diagnosis = _go_to(view, chosen)._replace(target=latest.target)
        else:
            diagnosis = _stay(view, latest, whole, [why for _, why in damaged])
            leaving = {one.prefix for one in diagnosis.rolled_back}
            diagnosis = diagnosis._replace(
                damaged=[d for d in damaged if d[0].prefix not in leaving]
            )
        require_movable(diagnosis, reader.url(""))
        dead = _find_dead_entries(view, whole) if diagnosis.newest else None
        return _Findings(view, diagnosis, latest.problem or dead)

    def _describe(
        self, findings: _Findings, staged: list[int], applied: bool = False
    ) -> RepairPlan:
        (view, diagnosis, problem), pins = findings, self._reader.pins()
        newest, state, target = diagnosis.newest, view.state, diagnosis.target

        def moving(one: Checkpoint) -> str:
            pinned = " (pinned)" if one.prefix in pins else ""
            return f"move {view.label(one)}{pinned} under {names.ASIDE}"

        disowned = [] if self._choice is None else staged
        actions = [f"{moving(one)}: {why}" for one, why in diagnosis.damaged]
        actions += [f"{moving(one)}: rolled back" for one in diagnosis.rolled_back]
        actions += [f"keep step {step}, which is staged, from being committed" for step in disowned]
        if newest and (actions or problem or applied or not diagnosis.state_names_newest):
            actions.insert(0, f"make the state file name {newest.prefix}")
        return RepairPlan(
            latest_step=newest.number if newest else None,
            latest_name=newest.prefix if newest else state.latest if state else None,
            unchecked=target.verdict.unknown if target else None,
            problems=(problem,) if problem else (),
            damaged=tuple(
                describe_verdict(view, one, Verdict([why])) for one, why in diagnosis.damaged
            ),
            rolled_back=tuple(one.step for one in diagnosis.rolled_back),
            disowned=tuple(disowned),
            actions=tuple(actions),
            obstacle=_find_obstacle(findings, staged) if self._choice is None else None,
            applied=applied,
            _apply=self._apply,
        )


def _find_obstacle(findings: _Findings, staged: list[int]) -> str | None:
    """Objects if what would move may be a staged step's parent, or its only shards."""
    view, diagnosis, _ = findings
    newest = diagnosis.newest
    moves_newer = any(not newest or one.step > newest.step for one, _ in diagnosis.damaged)
    if not staged or not moves_newer or diagnosis.rolled_back:
        return None
    way = f", or add --step {view.handle(newest)} to give up what is staged" if newest else ""
    return (
        f"Still staged here: step {some_of(staged)}, which this repair could keep from being "
        f"committed. Run `tfckpt push` first{way}."
    )


def _go_to(view: RunView, chosen: Checkpoint) -> Diagnosis:
    """Plans a state file that names `chosen`, and the rollback of any later steps."""
    verdict = view.reader.examine(chosen)
    if not verdict.may_load:
        raise CheckpointError(
            f"{chosen.prefix} is not whole: {verdict.objection}. Choose one that verify passes."
        )
    steps = family(view.checkpoints, chosen.basename)
    if chosen not in steps or verdict.global_step not in (None, chosen.step):
        return view.pointing_at(chosen)
    steps = [one for one in steps if one.step != chosen.step or one == chosen]
    diagnosis = diagnose(view.reader, view.stored, steps, chosen.basename, chosen.step, adopt=False)
    if diagnosis.newest != chosen:
        raise CheckpointError(
            f"Step {chosen.step} is being moved aside by an unfinished rollback. Run "
            "`tfckpt repair` without --step to finish that."
        )
    return diagnosis


def _stay(view: RunView, latest: Latest, whole: set[str], damage: list[str]) -> Diagnosis:
    """Plans a state file that names its own latest, or else the newest whole checkpoint."""
    diagnosis, target = view.diagnose(view.basename, adopt=False), latest.target
    if diagnosis.newest:
        return diagnosis
    if target and target.is_here and target.checkpoint and latest.may_load:
        return view.pointing_at(target.checkpoint)
    if not latest.fault and (target or whole):
        return diagnosis
    command = view.remedy(latest, whole)
    if command and "--step" not in command and view.checkpoints:
        command += f" --step {view.handle(view.checkpoints[-1])}"
    if command and whole:
        raise CheckpointError(f"{latest.problem} Choose what it should name, as in: {command}")
    why = damage[-1] if damage else latest.problem
    raise CheckpointError(
        f"{view.location} has no whole checkpoint{f' ({why})' if why else ''}, so there is "
        "nothing to rebuild from. Put one back with `tfckpt push`, or start in an empty model_dir."
    )


def _find_dead_entries(view: RunView, whole: set[str]) -> str | None:
    paths = view.state.paths if view.state else ()
    dead = [p for p in paths if names.prefix_of(p) not in whole and not view.reader.other_folder(p)]
    return f"The state file lists what is gone or damaged: {some_of(dead)}." if dead else None
