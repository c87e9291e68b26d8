"""Decides from the bucket alone which step a run is at, and makes the state file say so."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.log import logger
from tfckpt_hooks.publish.run import Run, step_of
from tfckpt_hooks.publish.survey import StoredState, StoredStep, find_damage, list_files
from tfckpt_hooks.storage.store import Store


class Diagnosis(NamedTuple):
    stored: StoredState
    steps: list[StoredStep]
    newest: StoredStep | None  # The newest whole step that nobody has rolled back.
    unsound: list[tuple[StoredStep, str]]  # Newer than that, with what is wrong.
    rolled_back: list[StoredStep]

    @property
    def state_names_newest(self) -> bool:
        state = self.stored.state
        return bool(state and self.newest and prefix_of(state.latest) == self.newest.prefix)


def diagnose(
    store: Store, stored: StoredState, steps: list[StoredStep], roll_back_to: int | None = None
) -> Diagnosis:
    """Changes nothing."""
    state = stored.state or State("")
    if roll_back_to is None:
        roll_back_to = _edited_back_to(state, steps)
    discarding = set(state.discarding)
    if roll_back_to is not None:
        discarding.update(step.prefix for step in steps if step.step > roll_back_to)
    newest, unsound = None, []
    for step in reversed([step for step in steps if step.prefix not in discarding]):
        problems = find_damage(store, step)
        if not problems:
            newest = step
            break
        unsound.append((step, problems[0]))
    rolled_back = [step for step in steps if step.prefix in discarding]
    return Diagnosis(stored, steps, newest, unsound, rolled_back)


def mend_state(run: Run, diagnosis: Diagnosis) -> None:
    """Points the state file at the newest whole step, and carries out any rollback.

    Raises PreconditionFailed if a late request has put the diagnosis out of date.
    """
    stored, newest = diagnosis.stored, diagnosis.newest
    if newest is None:
        run.state = None
        return
    state = sound_state(diagnosis, run.clock.time())
    if diagnosis.rolled_back or not diagnosis.state_names_newest:
        run.fence(newest)
    if diagnosis.rolled_back:
        # Recorded first, so that a restart finishes the rollback instead of adopting those steps.
        run.swap_state(state._replace(discarding=tuple(s.prefix for s in diagnosis.rolled_back)))
        files = [info for step in diagnosis.rolled_back for info in step.files.values()]
        where = run.set_aside(files, f"rolled-back-to-{newest.step}")
        message = f"The run was rolled back to step {newest.step}. Later steps are in {where}."
        run.journal.tell("set_aside", message, step=newest.step)
    elif not diagnosis.state_names_newest:
        logger.warning(
            "THE STATE FILE %s DOES NOT NAME THE NEWEST WHOLE STEP: %s. Going on from step %d. "
            "To choose another, run `tfckpt repair --step N`.",
            run.store.url(names.STATE),
            f"it names {stored.state.latest}" if stored.state else stored.problem,
            newest.step,
        )
    old = stored.state
    sound = old and (old.latest, old.paths, old.discarding) == (state.latest, state.paths, ())
    # An old job's late write may name a step that is about to be set aside. Ours makes it miss.
    if sound and not (stored.has_byte_order_mark or diagnosis.rolled_back or diagnosis.unsound):
        run.state = state
    else:
        run.swap_state(state)


def set_aside_unsound(run: Run, diagnosis: Diagnosis, keep: set[str]) -> None:
    """T5 would take any of their files for a checkpoint."""
    for step, problem in diagnosis.unsound:
        files = {} if step.prefix in keep else list_files(run.store, step.prefix)
        if files:
            where = run.set_aside(files.values(), f"damaged-{step.step}")
            message = f"STEP {step.step} IS NOT WHOLE: {problem}. Its files are now in {where}."
            run.journal.tell("set_aside", message, step=step.step)


def last_signs_of_run(diagnosis: Diagnosis) -> set[str]:
    """The damaged steps that alone show there was a run. Files without an index show nothing."""
    if diagnosis.newest or diagnosis.stored.info:
        return set()
    return {step.prefix for step, _ in diagnosis.unsound if step.index_file}


def sound_state(diagnosis: Diagnosis, now: float) -> State:
    """The state that names the newest whole step, and lists only steps that have their files."""
    newest = diagnosis.newest
    assert newest is not None
    older = {step.prefix: step for step in diagnosis.steps if step.step < newest.step}
    old = diagnosis.stored.state
    if old is None:
        # Which of them were being kept for good is unknown now, so all are.
        old = State("", paths=tuple(older), keep_through=newest.step - 1)
    times = dict(zip(map(prefix_of, old.paths), old.timestamps))
    wanted = {prefix_of(path) for path in (*old.paths, old.latest)}
    listed = [step for step in older.values() if step.prefix in wanted and step.has_all_files]
    listed.append(newest)
    retiring = [r for r in old.retiring if r[0] in older and r[0] not in wanted]
    if retiring and diagnosis.stored.info:
        # The latest entries were dated before their write, which may have taken hours to land.
        last, landed = max(since for _, since in retiring), diagnosis.stored.info.updated
        retiring = [(p, max(since, landed) if since == last else since) for p, since in retiring]
    return State(
        latest=newest.prefix,
        paths=tuple(step.prefix for step in listed),
        timestamps=tuple(times.get(s.prefix, s.files[names.INDEX].updated) for s in listed),
        last_preserved=now if old.last_preserved is None else old.last_preserved,
        retiring=tuple(retiring),
        keep_through=min(old.keep_through, newest.step - 1),
    )


def starting_point_without_steps(run: Run, diagnosis: Diagnosis) -> str | None:
    """For a run with no whole step: the checkpoint to start from, or None to start afresh."""
    stored, state = diagnosis.stored, diagnosis.stored.state
    named = set(map(prefix_of, (state.latest, *state.paths))) if state else set()
    # Any other files are what a job left that died in its first commit.
    had_steps = any(step.index_file or step.prefix in named for step in diagnosis.steps)
    if state and not had_steps:
        # People seed a fine-tuning run with a state file that names a pretrained checkpoint.
        if "://" in state.latest or state.latest.startswith("/"):
            if not state.latest.startswith(run.store.url("")):
                return state.latest
        elif "/" in state.latest:
            return run.store.url(state.latest)
        if run.store.stat(f"{prefix_of(state.latest)}.{names.INDEX}"):
            return run.store.url(prefix_of(state.latest))
    if stored.info or had_steps:
        if diagnosis.unsound:
            detail = diagnosis.unsound[0][1]
        elif state:
            detail = f"the state file names {state.latest}, which is gone"
        else:
            detail = f"the state file is unusable: {stored.problem}"
        raise CheckpointError(
            f"{run.store.url('')} held a run, but has no whole checkpoint now ({detail}). "
            "Put the files back, or use an empty model_dir to start afresh."
        )
    return None


def prefix_of(path: str) -> str:
    return path.rpartition("/")[2]


def _edited_back_to(state: State, steps: list[StoredStep]) -> int | None:
    """The usual rollback by hand changes the first line, and leaves the later steps listed."""
    present = {step.prefix for step in steps if step.has_all_files}
    later = [path for path in state.paths if step_of(path) > step_of(state.latest)]
    if prefix_of(state.latest) in present and any(prefix_of(path) in present for path in later):
        return step_of(state.latest)
    return None
