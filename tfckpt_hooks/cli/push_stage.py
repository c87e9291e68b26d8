"""Finishes what a dead job staged, as its restart would."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import take_inventory
from tfckpt_hooks.cli.progress import BYTES, progress
from tfckpt_hooks.cli.push_common import Outcome, UploadMeter, diagnose_destination
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.publish.journal import Journal
from tfckpt_hooks.publish.ownership import read_run_id
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.recovery import Vetted, describe_loss, describe_refusal, judge_stage
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.publish.stage import Stage, step_in
from tfckpt_hooks.publish.stage_lock import StageLock
from tfckpt_hooks.publish.survey import list_steps
from tfckpt_hooks.records import CheckpointEvent


class _Rehearsal(NamedTuple):
    vetted: Vetted
    has_side_files: bool  # That recovery would send.
    objections: list[str]
    basename: str
    newest_step: int | None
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
            rehearsal = _rehearse(connection, stage)
            waiting, placed = rehearsal.vetted
            unnamed = placed and not rehearsal.state_names_newest
            sends_side_files = rehearsal.has_side_files and (placed or not stage.sealed_steps())
            if waiting or unnamed or sends_side_files:
                return _recover(connection, stage, rehearsal)
            if placed:  # Only the stage needs tidying, and that is no reason to stop a job.
                stage.release(placed)
                return Outcome([], [placed.save.step], placed.save.step, rehearsal.objections)
            problems = rehearsal.objections
            if stage.sealed_steps():
                problems.append(
                    "Nothing was changed. Check DIR. To publish a sound step regardless, copy its "
                    "folder out of the stage and push the copy."
                )
            return Outcome([], [], rehearsal.newest_step, problems)
        finally:
            lock.release()


def _rehearse(connection: Connection, stage: Stage) -> _Rehearsal:
    """Recovery sets aside what the run disagrees with. A wrong DIR must not cause that."""
    inventory = take_inventory(connection)
    basename = stage.basename() or inventory.basename
    if basename != inventory.basename:
        inventory = inventory._replace(steps=list_steps(connection.store, basename))
    diagnosis = diagnose_destination(connection, inventory)
    judgement = judge_stage(connection.new_run(), stage, diagnosis, read_run_id(connection.store))
    losses = (describe_loss(stage, folder) for folder in judgement.unsealed)
    refusals = (describe_refusal(step_in(f), why, f) for f, why in judgement.refused.items())
    return _Rehearsal(
        judgement.vetted,
        not judgement.disagreement and any(stage.side.iterdir()),
        [*filter(None, losses), *refusals],
        basename,
        judgement.in_bucket.step,
        diagnosis.state_names_newest,
    )


def _recover(connection: Connection, stage: Stage, rehearsal: _Rehearsal) -> Outcome:
    published: list[int] = []
    problems: list[str] = []
    waiting, placed = rehearsal.vetted
    staged_steps = {staged.save.step for staged in waiting}

    def hear(event: CheckpointEvent) -> None:
        if event.kind == "committed" and event.step is not None:
            published.append(event.step)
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
        journal=Journal(connection.clock, hear),
    )
    meter = UploadMeter(publisher.uploader)
    connection.take_over(publisher.run)
    with progress("Uploading", sum(staged.size for staged in waiting), BYTES, meter.value):
        publisher.recover(rehearsal.basename)
        side_files = SideFiles(publisher.run, stage)
        side_files.load()
        side_files.send()
    present = [placed.save.step] if placed and placed.save.step not in published else []
    return Outcome(published, present, publisher.committed_step, problems)
