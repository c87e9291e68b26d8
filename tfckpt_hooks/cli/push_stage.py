"""Finishes what a dead job staged, as its restart would."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import take_inventory
from tfckpt_hooks.cli.progress import BYTES, progress
from tfckpt_hooks.cli.push_common import Outcome, UploadMeter, diagnose_destination
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import CheckpointEvent, EventLog
from tfckpt_hooks.formats.manifest import MANIFEST
from tfckpt_hooks.formats.names import prefix_of
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.recovery import (
    Judgement,
    describe_loss,
    describe_refusal,
    judge_stage,
    run_id_of,
)
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.run.ownership import read_run_id
from tfckpt_hooks.stage.checks import find_contradiction, find_local_damage
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.locks import StageLock


class _Rehearsal(NamedTuple):
    judgement: Judgement
    has_side_files: bool  # That recovery would send.
    objections: list[str]
    basename: str
    newest: str | None
    state_names_newest: bool


def push_stage(connection: Connection, stage: Stage) -> Outcome:
    lock = StageLock(stage.lock_file)
    with stage.explaining_errors():
        try:
            lock.acquire(connection.clock, limit=0)
        except CheckpointError as error:
            raise CheckpointError(
                f"A live job (process {stage.lock_file.read_text() or '?'}) holds the stage "
                f"{stage.folder}, and commits its steps itself. Wait for it, or stop it first."
            ) from error
        try:
            stage.create()  # A copy of it may lack the empty folders.
            _require_true_manifests(stage)
            rehearsal = _rehearse(connection, stage)
            waiting, placed = rehearsal.judgement.waiting, rehearsal.judgement.placed
            unnamed = placed and not rehearsal.state_names_newest
            sends_side_files = rehearsal.has_side_files and (placed or not stage.sealed_steps())
            if waiting or unnamed or sends_side_files:
                return _recover(connection, stage, rehearsal)
            done = rehearsal.judgement.done
            for (
                staged
            ) in done:  # Only the stage needs tidying, and that is no reason to stop a job.
                stage.discard(staged.save.folder)
            if placed:
                stage.release(placed)
            if placed or done:
                present = [staged.save.prefix for staged in (*done, placed) if staged]
                return Outcome([], present, rehearsal.newest, rehearsal.objections)
            problems = rehearsal.objections
            if stage.sealed_steps():
                problems.append(
                    "Nothing was changed. Check DIR. To publish a sound step regardless, copy its "
                    "folder out of the stage and push the copy."
                )
            return Outcome([], [], rehearsal.newest, problems)
        finally:
            lock.release()


def _require_true_manifests(stage: Stage) -> None:
    for staged in stage.sealed_steps():
        problem = find_contradiction(staged)
        if problem and not find_local_damage(staged, read=False) and "manifest" in problem:
            raise CheckpointError(
                f"Staged step {staged.save.step} cannot be pushed: {problem}. Nothing was changed. "
                f"Delete {staged.save.folder / MANIFEST} and push again, to have it rebuilt from "
                "the step's files."
            )


def _rehearse(connection: Connection, stage: Stage) -> _Rehearsal:
    """Recovery sets aside what the run disagrees with. A wrong DIR must not cause that."""
    inventory = take_inventory(connection)
    basename = stage.basename() or inventory.basename
    diagnosis = diagnose_destination(connection, inventory, basename)
    # A renamed stage cannot vouch for a run that has lost its id.
    is_its_own = stage.folder.name == stage_folder(stage.folder, connection.location).name
    run_id = run_id_of(connection.store, stage) if is_its_own else read_run_id(connection.store)
    judgement = judge_stage(connection.store, stage, diagnosis, run_id)
    losses = (describe_loss(stage, folder) for folder in judgement.unsealed)
    refusals = (describe_refusal(step_in(f), why, f) for f, why in judgement.refused.items())
    return _Rehearsal(
        judgement,
        not judgement.disagreement and any(stage.side.iterdir()),
        [*filter(None, losses), *refusals],
        basename,
        diagnosis.newest.prefix if diagnosis.newest else None,
        diagnosis.state_names_newest,
    )


def _recover(connection: Connection, stage: Stage, rehearsal: _Rehearsal) -> Outcome:
    published: list[str] = []
    problems: list[str] = []
    waiting, placed = rehearsal.judgement.waiting, rehearsal.judgement.placed
    staged_steps = {staged.save.step for staged in waiting}

    def hear(event: CheckpointEvent) -> None:
        if event.kind == "committed" and event.step is not None:
            published.append(prefix_of(event.path or ""))
            meter.step_done((event.size or 0) if event.step in staged_steps else 0)
        elif event.kind == "lost" or (event.kind == "set_aside" and event.path):
            problems.append(event.message)

    publisher = Publisher(
        connection.single_attempts,
        stage,
        connection.retry,
        retire_grace=0,  # Unused: a push never retires a step.
        clock=connection.clock,
        rng=connection.rng,
        workers=connection.workers,
        journal=EventLog(connection.clock.time, hear),
        open_folder=connection.open_folder,
    )
    meter = UploadMeter(publisher.uploader)
    connection.take_over(publisher.run, stage)
    with progress("Uploading", sum(staged.size for staged in waiting), BYTES, meter.value):
        publisher.recover(rehearsal.basename)
        side_files = SideFiles(publisher.run, stage)
        side_files.load()
        side_files.send()
    present = [placed.save.prefix] if placed and placed.save.prefix not in published else []
    state = publisher.run.state
    return Outcome(published, present, state.latest if state else None, problems)
