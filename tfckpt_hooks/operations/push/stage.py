"""Finishes what a dead job staged, as its restart would."""

from __future__ import annotations

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.push.folder import diagnose_destination
from tfckpt_hooks.operations.results import OnProgress, PushResult
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.publish import leftovers
from tfckpt_hooks.publish.publisher import Publisher
from tfckpt_hooks.publish.recoverer import Recoverer
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import reader_of
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.transfer.upload import Uploader


def push_stage(
    connection: Connection, stage: Stage, guard: JobGuard, progress: OnProgress
) -> PushResult:
    with stage.explaining_errors(), FileLock(stage.lock_file) as lock:
        guard.before_locking(stage)
        if not lock.try_acquire(sign=True):
            raise CheckpointError(
                f"A live job (process {lock.holder}) holds the stage {stage.folder}, and commits "
                "its checkpoints itself. Wait for it, or stop it first."
            )
        stage.create()  # A copy of it may lack the empty folders.
        return _push(connection, stage, guard, progress)


def _push(
    connection: Connection, stage: Stage, guard: JobGuard, progress: OnProgress
) -> PushResult:
    """Commits the stage. It takes the run over only if there is work, since DIR may be wrong."""
    reader = reader_of(connection)
    view = take_inventory(reader, connection.location)
    basename = stage.basename() or view.basename
    diagnosis = diagnose_destination(view, basename)
    # A renamed stage cannot vouch for a run that has lost its id.
    is_its_own = stage.folder.name == stage_folder(stage.folder, connection.location).name
    run_id = leftovers.run_id_of(reader, stage) if is_its_own else reader.run_id()
    plan = leftovers.plan(reader, stage, diagnosis, run_id)
    has_side_files = not plan.disagreement and any(stage.side.iterdir())
    sends_side_files = has_side_files and (plan.placed or not stage.sealed_steps())
    if plan.waiting or (plan.placed and not diagnosis.state_names_newest) or sends_side_files:
        uploader = Uploader(connection.store, connection.pool, connection.clock)
        publisher = Publisher(connection, reader, uploader, stage, 0, connection.pool)
        with guard.taking_over():
            publisher.take_over()
        size = sum(staged.size for staged in plan.waiting)
        with reporting(connection.clock, progress, "Uploading", size, counted=uploader.total):
            result = Recoverer(connection, reader, stage, publisher).recover(basename)
            side_files = SideFiles(connection, stage, publisher.confirm_ownership)
            side_files.load()
            side_files.send()
        placed = {plan.placed.save.prefix}.difference(result.committed) if plan.placed else ()
        latest = publisher.state.latest if publisher.state else None
        return PushResult(tuple(result.committed), tuple(placed), latest, tuple(result.problems))
    return _tidy(stage, plan, diagnosis.newest.prefix if diagnosis.newest else None)


def _tidy(stage: Stage, plan: leftovers.RecoveryPlan, latest: str | None) -> PushResult:
    """Clears what is committed out of the stage, which is no reason to stop a job."""
    problems = [leftovers.describe_loss(folder) for folder in plan.unsealed]
    problems += [leftovers.describe_refusal(step_in(f), why, f) for f, why in plan.refused.items()]
    for staged in plan.done:
        stage.discard(staged.save.folder)
    if plan.placed:
        stage.release(plan.placed)
    present = tuple(staged.save.prefix for staged in (*plan.done, plan.placed) if staged)
    if not present and stage.sealed_steps():
        problems.append(
            "Nothing was changed. Check DIR. To commit a whole checkpoint regardless, copy its "
            "folder out of the stage and push the copy."
        )
    return PushResult((), present, latest, tuple(problems))
