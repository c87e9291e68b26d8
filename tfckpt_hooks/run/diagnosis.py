"""Decides from the bucket alone which checkpoint a run goes on from. Nothing here writes.

A checkpoint that the state file names, and that loads, is the user's order. Another is chosen only
to finish a commit of ours that was cut short, or if the state file names nothing that loads.
"""

from __future__ import annotations

import math
import shlex
from typing import Container, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.run.checkpoint import Checkpoint, Mark, StoredState, family
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.run.reader import RunReader, StateTarget
from tfckpt_hooks.storage.store import generation_of


class Diagnosis(NamedTuple):
    """Where a run goes on from, and what has to change in it first."""

    stored: StoredState
    basename: str
    steps: list[Checkpoint]  # Of that basename.
    v1: Sequence[Checkpoint] = ()  # Those of that basename that are in the V1 format.
    target: StateTarget | None = None  # What the state file names.
    newest: Checkpoint | None = None  # The step to go on from, if it is one of `steps`.
    seed: StateTarget | None = None  # Or else a checkpoint of another name or folder.
    verdict: Verdict | None = None  # On whichever it is.
    damaged: Sequence[tuple[Checkpoint, str]] = ()  # To set aside, with what is wrong.
    rolled_back: Sequence[Checkpoint] = ()  # To set aside too.
    passed_over: Sequence[Checkpoint] = ()  # Later steps that stay where they are.
    marked: Container[int] = ()  # The steps at which a commit of ours has begun.
    unlisted: Sequence[Checkpoint] = ()  # Earlier steps whose commit lacks only the state file.

    @property
    def state_names_newest(self) -> bool:
        state, here = self.stored.state, self.target is None or self.target.is_here
        return bool(
            state and self.newest and here and prefix_of(state.latest) == self.newest.prefix
        )

    @property
    def misleads_tensorflow(self) -> bool:
        """Tells whether TensorFlow would find other weights than `newest`, or none."""
        state, newest = self.stored.state, self.newest
        is_plain = state and newest and state.latest == newest.prefix and self.state_names_newest
        return bool(
            newest and (not is_plain or self.stored.has_byte_order_mark or self.rolled_back)
        )

    def shows_a_run(self, step: Checkpoint) -> bool:
        """Tells whether those files are more than what a job left that died in its commit."""
        return bool(step.index_file) or (step.has_data and step.step not in self.marked)

    def last_signs_of_run(self) -> set[str]:
        """Returns the damaged checkpoints that alone show that there was a run."""
        if self.newest or self.stored.info:
            return set()
        return {step.prefix for step, _ in self.damaged if self.shows_a_run(step)}

    def sound_state(self, now: float) -> State:
        """Returns a state that names `newest`, and lists only checkpoints with all their files."""
        newest = self.newest
        assert newest is not None
        leaving = {step.prefix for step, _ in self.damaged}
        older = {
            s.prefix: s for s in self.steps if s.step < newest.step and s.prefix not in leaving
        }
        old = self.stored.state
        if old is None:
            # Unless we have just placed them, any may have been kept for good, so all are.
            unknown = older.keys() - {step.prefix for step in self.unlisted}
            old = State("", paths=tuple(older), keep_through=newest.step - 1 if unknown else -1)
        times = dict(zip(map(prefix_of, old.paths), old.timestamps))
        wanted = old.listed | {s.prefix for s in self.unlisted}
        listed = [s for s in older.values() if s.prefix in wanted and s.has_all_files]
        listed.append(newest)
        retiring = [r for r in old.retiring if r[0] in older and r[0] not in wanted]
        state = State(
            latest=newest.prefix,
            paths=tuple(step.prefix for step in listed),
            timestamps=tuple(times.get(s.prefix, s.updated) for s in listed),
            last_preserved=now if old.last_preserved is None else old.last_preserved,
            retiring=tuple(retiring),
            keep_through=max(-1, min(old.keep_through, newest.step - 1)),
            unscheduled=tuple(
                item for item in old.unscheduled if item[0] in {s.prefix for s in listed}
            ),
        )
        return state.landed_at(self.stored.info.updated) if self.stored.info else state


def diagnose(
    reader: RunReader,
    stored: StoredState,
    checkpoints: list[Checkpoint],
    basename: str,
    roll_back_to: int | None = None,
    adopt: bool = True,
) -> Diagnosis:
    """Finds the checkpoint to go on from. With `adopt`, that may be a commit that was cut short."""
    state, steps = stored.state or State(""), family(checkpoints, basename)
    target = reader.locate(state.latest, steps) if stored.state and roll_back_to is None else None
    seed = target if target and _is_seed(target, basename, steps) else None
    reach: float = math.inf if roll_back_to is None else roll_back_to
    if seed:
        reach = -1
    elif target and _is_in_family(target, basename):
        reach = step_of(target.path)
        roll_back_to = _edited_back_to(state, steps)
    discarding = {p for p in state.discarding if not seed and step_of(p) > step_of(state.latest)}
    if roll_back_to is not None:
        discarding.update(step.prefix for step in steps if step.step > roll_back_to)
    rolled_back = [s for s in steps if s.prefix in discarding]
    live = [s for s in reversed(steps) if s.prefix not in discarding]
    # Padding can give two of them one number.
    live.sort(key=lambda s: (-s.step, s.prefix != prefix_of(state.latest)))
    known = state.listed | {prefix for prefix, _ in state.retiring}
    marks = reader.marks() if any(s.prefix not in known for s in live) else set()
    marked = {mark.step for mark in marks}
    damaged: list[tuple[Checkpoint, str]] = []

    def is_damaged(step: Checkpoint) -> bool:
        problems = reader.examine(step).problems
        damaged.extend((step, problem) for problem in problems[:1])
        return bool(problems)

    def is_ours(step: Checkpoint) -> bool:
        if not adopt or step.step not in marked:
            return False
        crc = reader.examine(step).index_crc
        return any((mark.step, mark.index_crc) == (step.step, crc) for mark in marks)

    def was_cut_short(step: Checkpoint) -> bool:
        """Tells whether our commit of it is unfinished. A state file written since overrules it."""
        generation = generation_of(stored.info)
        return (
            is_ours(step) and Mark(step.step, generation, reader.examine(step).index_crc) in marks
        )

    def is_usable(step: Checkpoint) -> bool:
        verdict = reader.examine(step)
        return verdict.may_load and verdict.global_step in (None, step.step)

    def is_trusted(step: Checkpoint) -> bool:
        return seed is not None and step.has_all_files and step.step not in marked

    later = [s for s in live if s.step > reach and (is_trusted(s) or not is_damaged(s))]
    newest = next(filter(was_cut_short, later), None)
    if newest is None and seed is None and not (target and _is_beyond_us(target)):
        earlier = (s for s in live if s.step <= reach and not is_damaged(s))
        newest = next(filter(is_usable, earlier), None) or next(filter(is_usable, later), None)
    unlisted = []
    if newest:
        judged = known | {step.prefix for step, _ in damaged}
        behind = [s for s in live if s.step < newest.step and s.step in marked]
        unlisted = [
            s for s in behind if s.prefix not in judged and not is_damaged(s) and is_ours(s)
        ]
        later, seed = [step for step in later if step.step > newest.step], None
    return Diagnosis(
        stored=stored,
        basename=basename,
        steps=steps,
        v1=[one for one in checkpoints if one.is_v1 and one.is_step_of(basename)],
        target=target,
        newest=newest,
        seed=seed,
        verdict=reader.examine(newest) if newest else seed.verdict if seed else None,
        damaged=damaged,
        rolled_back=rolled_back,
        passed_over=later,
        marked=marked,
        unlisted=unlisted,
    )


def require_a_start(diagnosis: Diagnosis, folder: str, has_staged_steps: bool) -> None:
    """Raises where going on would take a guess at which weights the user wants."""
    stored, state, target = diagnosis.stored, diagnosis.stored.state, diagnosis.target
    newest = diagnosis.newest
    if target and _is_beyond_us(target):
        remedy = f"To go on from another checkpoint: {repair_command(folder, 'N')} --yes"
        if not target.verdict.refused:
            remedy = "Train one step without this package, which saves it in today's format."
        raise CheckpointError(
            f"Cannot go on from {target.path}: {target.verdict.unknown}. {remedy}"
        )
    if (
        target
        and newest
        and not target.verdict.may_load
        and not _is_in_family(target, diagnosis.basename)
    ):
        raise CheckpointError(
            f"The state file names {target.path}, which cannot be loaded: "
            f"{target.verdict.objection}. To train from it, put its files there and start again. "
            f"To go on from step {newest.step} instead: {repair_command(folder, newest.step)} --yes"
        )
    listed = state.listed if state else ()
    signs = (s for s in diagnosis.steps if diagnosis.shows_a_run(s) or s.prefix in listed)
    had = [*diagnosis.v1, *signs]
    if newest or diagnosis.seed or has_staged_steps or not (stored.info or had):
        return
    if diagnosis.damaged:
        detail = diagnosis.damaged[0][1]
    elif state and target:
        detail = f"the state file names {state.latest}, and {target.verdict.objection}"
    elif had:
        kind = "is in the V1 format" if had[-1].is_v1 else "is unreadable, or holds another step"
        raise CheckpointError(
            f"The state file of {folder} cannot be used, as {stored.problem}, and {had[-1].prefix} "
            f"{kind}. To go on from it: {repair_command(folder, had[-1].step)} --yes. To start "
            "afresh, use an empty model_dir."
        )
    else:
        detail = f"the state file is unusable: {stored.problem}"
    raise CheckpointError(
        f"{folder} held a run, but has no whole checkpoint now ({detail}). "
        "Put the files back, or use an empty model_dir to start afresh."
    )


def require_no_guess(diagnosis: Diagnosis, folder: str) -> None:
    """Refuses a checkpoint without a state file where no job of ours has run."""
    if diagnosis.newest:
        raise CheckpointError(
            f"{folder} holds {diagnosis.newest.prefix} and no state file, so TensorFlow would "
            "start afresh and overwrite it. To start afresh or warm-start from it, use an empty "
            f"model_dir. To go on from it: {repair_command(folder, diagnosis.newest.step)} --yes"
        )


def require_movable(diagnosis: Diagnosis, folder: str) -> None:
    """Refuses if the bucket protects a file that would have to be set aside."""
    leaving = [*diagnosis.rolled_back, *(step for step, _ in diagnosis.damaged)]
    for info in (info for step in leaving for info in step.files.values() if info.held):
        raise CheckpointError(
            f"{folder}{info.name} must be set aside, but a hold or a retention policy protects it, "
            "so nothing was changed. Release the hold, or copy the run and go on in the copy."
        )


def repair_command(folder: str, choice: int | str | None = None) -> str:
    step = [] if choice is None else ["--step", str(choice)]
    return shlex.join(["tfckpt", "repair", folder.rstrip("/") or "/", *step])


def _is_in_family(target: StateTarget, basename: str) -> bool:
    own, step = names.split_prefix(prefix_of(target.path))
    return target.is_here and own == basename and step != names.NO_STEP


def _is_beyond_us(target: StateTarget) -> bool:
    """Tells whether we cannot go on from it. A V1 `.meta` here is in the first save's way."""
    is_v1 = target.checkpoint is not None and target.checkpoint.is_v1
    return target.verdict.refused or (target.is_here and is_v1)


def _is_seed(target: StateTarget, basename: str, steps: list[Checkpoint]) -> bool:
    """Tells whether the run starts from a checkpoint that is not one of its own steps."""
    if not target.is_here and target.checkpoint is None and not any(s.index_file for s in steps):
        return True  # The workers may see what we do not, and there is nothing else to choose.
    if not target.verdict.may_load or _is_beyond_us(target):
        return False
    misnamed = target.verdict.global_step not in (None, step_of(target.path))
    return misnamed or not _is_in_family(target, basename)


def _edited_back_to(state: State, steps: list[Checkpoint]) -> int | None:
    """Returns the step of a rollback by hand, which changes the first line and not the list.

    A Saver that began counting again also lists later steps, but before its latest.
    """
    present = {step.prefix for step in steps if step.has_all_files}
    latest, last = prefix_of(state.latest), prefix_of(state.paths[-1] if state.paths else "")
    later = {prefix for prefix in map(prefix_of, state.paths) if step_of(prefix) > step_of(latest)}
    return step_of(latest) if latest in present and last in later and later & present else None
