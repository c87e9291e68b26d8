"""Finishes what a dead job staged, as its restart would."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import read_run_id, take_inventory
from tfckpt_hooks.cli.progress import BYTES, progress
from tfckpt_hooks.cli.push_common import Outcome, UploadMeter, diagnose_destination
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.publish.journal import Journal
from tfckpt_hooks.publish.manifest import Parent
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.recovery import Vetted, vet_stage
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.publish.stage import Stage
from tfckpt_hooks.publish.stage_lock import StageLock
from tfckpt_hooks.publish.survey import list_steps
from tfckpt_hooks.records import CheckpointEvent


class _Rehearsal(NamedTuple):
    vetted: Vetted
    has_side_files: bool  # That recovery would send.
    objections: list[str]
    basename: str
    newest_step: int | None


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
            if waiting or placed or (rehearsal.has_side_files and not stage.sealed_steps()):
                return _recover(connection, stage, rehearsal)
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
    run, untouched = connection.new_run(), _UntouchedStage(stage)
    run.journal = journal = _SilentJournal(connection)
    run.ownership.run_id = read_run_id(connection.store)
    vetted = vet_stage(run, untouched, diagnosis)
    has_side_files = any(path not in untouched.refused for path in stage.side.iterdir())
    newest_step = diagnosis.newest.step if diagnosis.newest else None
    return _Rehearsal(vetted, has_side_files, journal.messages, basename, newest_step)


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


class _UntouchedStage(Stage):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.folder, stage.disk)
        self.refused: set[Path] = set()

    def set_aside(self, path: Path) -> Path:
        self.refused.add(path)
        return path

    def discard(self, folder: Path) -> None:
        pass

    def set_parent(self, parent: Parent) -> None:
        pass


class _SilentJournal(Journal):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.clock)
        self.messages: list[str] = []

    def tell(self, kind: str, message: str, **details: Any) -> None:
        self.messages.append(message)
