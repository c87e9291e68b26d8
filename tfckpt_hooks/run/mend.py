"""Makes the state file say what a diagnosis found, and moves what is unsound out of the way."""

from __future__ import annotations

import shlex

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import prefix_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.run.checkpoint import list_files
from tfckpt_hooks.run.diagnosis import Diagnosis
from tfckpt_hooks.run.writer import RunWriter


def mend_state(run: RunWriter, diagnosis: Diagnosis, ordered: bool = False) -> None:
    """Points the state file at the step to go on from, and carries out any rollback.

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
    elif not diagnosis.state_names_newest and not ordered:
        logger.warning(
            "THE STATE FILE %s DOES NOT NAME THE NEWEST WHOLE STEP: %s. Going on from step %d. "
            "To choose another: tfckpt repair %s --step N",
            run.store.url(names.STATE),
            f"it names {stored.state.latest}" if stored.state else stored.problem,
            newest.step,
            shlex.quote(run.store.url("").rstrip("/")),
        )
    old = stored.state
    sound = old and (old.latest, old.paths, old.discarding) == (state.latest, state.paths, ())
    # An old job's late write may name a step that is about to be set aside. Ours makes it miss.
    if sound and not (stored.has_byte_order_mark or diagnosis.rolled_back or diagnosis.unsound):
        run.state = state
    else:
        run.swap_state(state)


def set_aside_unsound(run: RunWriter, diagnosis: Diagnosis, keep: set[str]) -> None:
    """T5 would take any of their files for a checkpoint."""
    for step, problem in diagnosis.unsound:
        files = {} if step.prefix in keep else list_files(run.store, step.prefix)
        if files:
            where = run.set_aside(files.values(), f"damaged-{max(0, step.step)}")
            label = step.prefix if step.step == names.NO_STEP else f"STEP {step.step}"
            message = f"{label} IS NOT WHOLE: {problem}. Its files are now in {where}."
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
    leaving = {step.prefix for step, _ in diagnosis.unsound}
    older = {
        s.prefix: s for s in diagnosis.steps if s.step < newest.step and s.prefix not in leaving
    }
    old = diagnosis.stored.state
    if old is None:
        # Which of them were being kept for good is unknown now, so all are.
        old = State("", paths=tuple(older), keep_through=newest.step - 1 if older else -1)
    times = dict(zip(map(prefix_of, old.paths), old.timestamps))
    wanted = {*map(prefix_of, (*old.paths, old.latest)), *(s.prefix for s in diagnosis.unlisted)}
    listed = [s for s in older.values() if s.prefix in wanted and s.has_all_files and not s.is_v1]
    listed.append(newest)
    retiring = [r for r in old.retiring if r[0] in older and r[0] not in wanted]
    if retiring and diagnosis.stored.info:
        # The latest entries were dated before their write, which may have taken hours to land.
        last, landed = max(since for _, since in retiring), diagnosis.stored.info.updated
        retiring = [(p, max(since, landed) if since == last else since) for p, since in retiring]
    return State(
        latest=newest.prefix,
        paths=tuple(step.prefix for step in listed),
        timestamps=tuple(times.get(s.prefix, s.updated) for s in listed),
        last_preserved=now if old.last_preserved is None else old.last_preserved,
        retiring=tuple(retiring),
        keep_through=max(-1, min(old.keep_through, newest.step - 1)),
    )
