"""Sorts what a dead job left in the stage into what may be published and what may not."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.publish.commit import holds
from tfckpt_hooks.publish.manifest import MANIFEST, Parent, StagedStep, read_manifest
from tfckpt_hooks.publish.mend import Diagnosis
from tfckpt_hooks.publish.run import Run, step_of
from tfckpt_hooks.publish.stage import Stage, find_local_damage, step_in


class Vetted(NamedTuple):
    waiting: list[StagedStep]  # To publish, oldest first.
    placed: StagedStep | None  # The bucket's newest whole step, if its job died before tidying up.


class Judgement(NamedTuple):
    vetted: Vetted
    unsealed: list[Path]
    refused: dict[Path, str]  # Steps' folders, with what speaks against each.
    disagreement: str | None  # Why nothing in the stage, side files included, fits the run.
    in_bucket: Parent


def judge_stage(run: Run, stage: Stage, diagnosis: Diagnosis, run_id: str) -> Judgement:
    """Changes nothing, so it needs no ownership."""
    newest = diagnosis.newest
    index_crc = run.store.crc_of(newest.files[names.INDEX]) if newest else None
    in_bucket = Parent(run_id, newest.step if newest else None, index_crc)

    sealed, unsealed, refused = [], [], {}
    for folder in stage.step_folders():
        if not (folder / MANIFEST).exists():
            unsealed.append(folder)
            continue
        try:
            sealed.append(read_manifest(folder))
        except FormatError as error:
            refused[folder] = str(error)
    placed = next((staged for staged in sealed if staged.as_parent == in_bucket), None)
    if placed:
        sealed.remove(placed)
    disagreement = None if placed else _disagreement(stage.parent(), in_bucket, diagnosis)
    accepted: list[StagedStep] = []
    for staged in sealed:
        last_step = accepted[-1].save.step if accepted else in_bucket.step
        problem = disagreement
        if not problem and last_step is not None and staged.save.step <= last_step:
            problem = f"the run is at step {last_step} already"
        problem = problem or find_local_damage(staged) or find_missing_shard(run, staged)
        if problem:
            refused[staged.save.folder] = problem
        else:
            accepted.append(staged)
    return Judgement(Vetted(accepted, placed), unsealed, refused, disagreement, in_bucket)


def vet_stage(run: Run, stage: Stage, diagnosis: Diagnosis) -> Vetted:
    """Leaves no other steps in the stage than those it returns."""
    judgement = judge_stage(run, stage, diagnosis, run.ownership.run_id)
    for folder in judgement.unsealed:
        loss = describe_loss(stage, folder)
        if loss:
            run.journal.tell("lost", loss, step=step_in(folder))
        stage.discard(folder)
    for folder, problem in judgement.refused.items():
        _set_aside(run, stage, folder, problem)
    for staged in judgement.vetted.waiting:
        # Its job may have died before this sync, and a step must not vanish in mid-commit.
        stage.disk.sync(staged.save.folder)
    if judgement.disagreement:
        for path in stage.side.iterdir():
            stage.set_aside(path)
        stage.disk.sync(stage.steps)
    if not judgement.vetted.placed:
        stage.set_parent(judgement.in_bucket)
    return judgement.vetted


def describe_loss(stage: Stage, unsealed: Path) -> str | None:
    """None if the folder is only what remains of a committed step."""
    parent, step = stage.parent(), step_in(unsealed)
    if parent is None or parent.step is None or step > parent.step:
        return f"step {step} was lost: its job ended before it was fully staged."
    return None


def describe_refusal(step: int, problem: str, where: Path) -> str:
    return f"Staged step {step} is not published: {problem}. It is kept in {where}."


def _disagreement(parent: Parent | None, in_bucket: Parent, diagnosis: Diagnosis) -> str | None:
    if parent == in_bucket:
        return None
    if parent is None or parent.run_id != in_bucket.run_id:
        return "it belongs to an earlier run; model_dir has been wiped or rolled back since"
    # A step that follows one which is damaged now is the best that the run has.
    state = diagnosis.stored.state
    damaged = {step.step for step, _ in diagnosis.unsound}
    if state and (in_bucket.step is None or step_of(state.latest) > in_bucket.step):
        damaged.add(step_of(state.latest))
    if parent.step in damaged:
        return None
    return f"it follows step {parent.step}, and the run in the bucket has moved on or been wiped"


def find_missing_shard(run: Run, staged: StagedStep) -> str | None:
    for file in staged.files:
        if file.remote is not None:
            places = (file.remote, f"{staged.save.prefix}.{file.suffix}")
            if not any(holds(run.store, run.store.stat(name), file) for name in places):
                return f"its shard {run.store.url(file.remote)} is gone"
    return None


def _set_aside(run: Run, stage: Stage, folder: Path, problem: str) -> None:
    step, where = step_in(folder), stage.set_aside(folder)
    message = describe_refusal(step, problem, where)
    run.journal.tell("set_aside", message, step=step, path=str(where))
