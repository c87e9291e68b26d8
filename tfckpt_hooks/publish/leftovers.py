"""Sorts what a dead job left in the stage into what may be published and what may not."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Callable, NamedTuple

from tfckpt_hooks.formats import crc, manifest, names
from tfckpt_hooks.formats.manifest import MANIFEST, Parent, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.run.diagnosis import Diagnosis
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage import checks as staged_checks
from tfckpt_hooks.stage.stage import Stage, step_in
from tfckpt_hooks.storage.store import crc_of_file

_LOST = "lost"  # In place of a run's id.
_FRESH = 0  # In place of a parent's checksum.


class RecoveryPlan(NamedTuple):
    waiting: list[StagedCheckpoint]  # To publish, oldest first.
    placed: StagedCheckpoint | None  # The run's newest, if its job died before tidying up.
    done: list[StagedCheckpoint]  # Earlier steps, likewise.
    rebuilt: list[StagedCheckpoint]  # Those of all these whose manifests had to be made anew.
    unsealed: list[Path]
    refused: dict[Path, str]  # Steps' folders, with what speaks against each.
    disagreement: str | None  # Why nothing in the stage, side files included, fits the run.
    in_bucket: Parent
    spent: list[Path]  # Unsealed, but only the remains of committed steps.


def lost_run_id(reader: RunReader, stage: Stage | None) -> str:
    """Returns the stage's run id for a run without an owner record, unless that was wiped."""
    if stage is None or stage.run_id() in ("", _LOST):
        return ""
    steps = reader.objects(f"{stage.basename() or names.DEFAULT_BASENAME}-")
    signs = (names.STATE, names.OWNER, names.GRAPH)
    return stage.run_id() if any(map(reader.stat, signs)) or any(steps) else ""


def run_id_of(reader: RunReader, stage: Stage) -> str:
    return reader.run_id() or lost_run_id(reader, stage)


def plan(
    reader: RunReader, stage: Stage, diagnosis: Diagnosis, run_id: str, read: bool = True
) -> RecoveryPlan:
    """Sorts the stage's folders, and changes nothing. Unless `read`, it trusts the files' bytes."""
    in_bucket = _parent_in_bucket(diagnosis, run_id)
    sealed, rebuilt, unsealed, refused = [], [], [], {}
    for folder in stage.step_folders():
        if (folder / manifest.NONFINITE).exists():
            refused[folder] = "its weights are not finite"
            continue
        staged, why = _read_sound_manifest(folder)
        if staged is None:
            name = functools.partial(_prefix_for, diagnosis)
            staged = staged_checks.rebuild_manifest(folder, stage.run_id() or _LOST, name, reader)
            rebuilt += [staged] if staged else []
        if staged:
            sealed.append(staged)
        elif why:
            refused[folder] = why
        else:
            unsealed.append(folder)
    placed = next((staged for staged in sealed if staged.as_parent == in_bucket), None)
    steps = (one.step for one in (in_bucket, stage.parent()) if one and one.step is not None)
    committed = max(steps, default=-1)
    spent = [folder for folder in unsealed if step_in(folder) <= committed]
    unsealed = [folder for folder in unsealed if folder not in spent]
    is_ours = placed or any(_committed_unsealed(stage, folder, in_bucket) for folder in spent)
    disagreement = None if is_ours else _disagreement(stage, in_bucket, diagnosis)
    stored = {step.prefix: step for step in diagnosis.steps}
    known = _steps_of_the_run(diagnosis)
    waiting: list[StagedCheckpoint] = []
    done = []
    for staged in (staged for staged in sealed if staged is not placed):
        save, problem = staged.save, disagreement
        if save.step == in_bucket.step or save.prefix in known:
            index = stored[save.prefix].index_file if save.prefix in stored else None
            if reader.matches(index, staged.index_file):
                done.append(staged)
                continue
            problem = problem or f"the run has a checkpoint of step {save.step} already"
        if not problem and waiting and waiting[-1].save.step == save.step:
            problem = f"step {save.step} is staged twice"
        problem = problem or staged_checks.find_local_damage(staged, read)
        problem = problem or staged_checks.find_missing_shard(reader, staged)
        if problem:
            refused[save.folder] = problem
        else:
            waiting.append(staged)
    return RecoveryPlan(
        waiting, placed, done, rebuilt, unsealed, refused, disagreement, in_bucket, spent
    )


def apply(planned: RecoveryPlan, stage: Stage, tell: Callable[..., None]) -> None:
    """Clears the stage of all steps but those that are waiting, placed or done."""
    for folder in planned.unsealed:
        tell("lost", describe_loss(folder), step=step_in(folder))
        stage.discard(folder)
    for staged in planned.rebuilt:
        stage.disk.sync(staged.save.folder / names.INDEX)
        stage.disk.replace_durably(
            staged.save.folder / MANIFEST, manifest.serialize_manifest(staged)
        )
    for folder, problem in planned.refused.items():
        step, where = step_in(folder), stage.set_aside(folder)
        message = describe_refusal(step, problem, where)
        tell("set_aside", message, step=step, path=str(where))
    for staged in planned.waiting:
        # Its job may have died before this sync, and a step must not vanish in mid-commit.
        stage.disk.sync(staged.save.folder)
    if planned.disagreement:
        for path in stage.side.iterdir():
            stage.set_aside(path)
        stage.disk.sync(stage.steps)
    if not planned.placed:
        stage.set_parent(planned.in_bucket)
    for folder in planned.spent:
        stage.discard(folder)


def describe_loss(unsealed: Path) -> str:
    return f"step {step_in(unsealed)} was lost: its job ended before it was fully staged."


def describe_refusal(step: int, problem: str, where: Path) -> str:
    return f"The staged checkpoint of step {step} is not committed: {problem}. It is in {where}."


def _committed_unsealed(stage: Stage, folder: Path, in_bucket: Parent) -> bool:
    """Tells whether the run's newest came from this folder, by a commit that beat its sync."""
    index = folder / manifest.EARLY_INDEX
    return index.is_file() and in_bucket == Parent(
        stage.run_id(), step_in(folder), crc_of_file(index, 0, index.stat().st_size)
    )


def _steps_of_the_run(diagnosis: Diagnosis) -> set[str]:
    """Returns the earlier prefixes that the state file will list or retire, once it is mended."""
    if diagnosis.newest is None:
        return set()
    state = diagnosis.sound_state(0)
    return {*state.paths[:-1], *(prefix for prefix, _ in state.retiring)}


def _read_sound_manifest(folder: Path) -> tuple[StagedCheckpoint | None, str | None]:
    """Returns the manifest, or else what is wrong with it. A folder without one gives neither."""
    try:
        staged = manifest.read_manifest(folder)
    except FileNotFoundError:
        return None, None
    except FormatError as error:
        return None, str(error)
    problem = staged_checks.find_contradiction(staged)
    if not problem and folder.name != f"{staged.save.step}-{staged.save.id}":
        problem = "its folder was renamed"
    return None if problem else staged, problem


def _prefix_for(diagnosis: Diagnosis, step: int) -> str:
    """Names a step, padded with zeros if the run's other names are."""
    numbers = (stored.prefix.rpartition("-")[2] for stored in diagnosis.steps)
    digits = max((len(number) for number in numbers if number.startswith("0")), default=1)
    return f"{diagnosis.basename}-{step:0{digits}d}"


def _parent_in_bucket(diagnosis: Diagnosis, run_id: str) -> Parent:
    newest, seed, verdict = diagnosis.newest, diagnosis.seed, diagnosis.verdict
    if newest and verdict:
        return Parent(run_id, newest.step, verdict.index_crc)
    if seed and diagnosis.stored.state:
        own = seed.verdict.index_crc if seed.is_here else None
        return Parent(run_id, None, crc.crc32c(f"{diagnosis.stored.state.latest} {own}".encode()))
    return Parent(run_id, None, _FRESH)


def _disagreement(stage: Stage, in_bucket: Parent, diagnosis: Diagnosis) -> str | None:
    """Says why the stage does not fit the run, or returns None if it does."""
    parent, state = stage.parent(), diagnosis.stored.state
    if parent == in_bucket or (in_bucket.step is None and parent == (in_bucket.run_id, None, None)):
        return None
    if stage.run_id() in ("", _LOST):
        return "all its records are gone, so nothing tells which run it belongs to"
    if stage.run_id() != in_bucket.run_id or not in_bucket.run_id:
        return "it belongs to an earlier run; model_dir has been wiped or rolled back since"
    if state and (diagnosis.seed or diagnosis.passed_over) and (parent or diagnosis.passed_over):
        return f"the state file has been changed since, and names {state.latest}"
    if parent is None:  # Lost, so the run's id is all there is to go by.
        return None
    # A step that follows one which is damaged now is the best that the run has.
    damaged = {step.step for step, _ in diagnosis.damaged}
    if state and (in_bucket.step is None or step_of(state.latest) > in_bucket.step):
        damaged.add(step_of(state.latest))
    if parent.step in damaged:
        return None
    follows = "the run's start" if parent.step is None else f"step {parent.step}"
    return f"it follows {follows}, and the run in the bucket has moved on or been wiped"
