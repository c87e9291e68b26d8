"""Gives an uploaded step its final names: data and `.meta`, then `.index`, then the state file."""

from __future__ import annotations

import functools
from typing import Callable, Collection, Container, Sequence

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import Retention, Verdict, apply_retention
from tfckpt_hooks.run.checkpoint import Pins, list_files
from tfckpt_hooks.run.integrity import holds
from tfckpt_hooks.run.marks import mark_name
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.storage.store import ABSENT, Body, generation_of
from tfckpt_hooks.transfer.upload import Uploader

_MAX_LISTED = 50_000  # Keeps the state file well inside its size limit.


def commit(
    run: RunWriter,
    uploader: Uploader,
    staged: StagedCheckpoint,
    retention: Retention,
    deleted: Collection[str],
) -> None:
    """A step older than the latest is only listed. Those `deleted` leave the ledger."""
    save, old = staged.save, run.state or State("")
    if save.step in map(step_of, old.paths):
        raise CheckpointError(f"the run was at step {save.step} already")
    despite_races(lambda: _place_files(run, uploader, staged, marked=True))
    pins = Pins(run.store) if retention.max_to_keep else ()
    earlier = tuple(entry for entry in old.retiring if entry[0] not in deleted)
    listed, verdict = _sort_out(old, [save], retention, pins)
    staying, doomed = set(verdict.listed), {s for s in verdict.retired if s > old.keep_through}
    paths, timestamps = zip(*(item for item in listed if step_of(item[0]) in staying))

    def state_as_of_now() -> State:
        retiring = [(prefix, run.clock.time()) for prefix, _ in listed if step_of(prefix) in doomed]
        return old._replace(
            latest=paths[-1],
            paths=paths,
            timestamps=timestamps,
            last_preserved=verdict.last_preserved,
            retiring=(*earlier, *retiring),
        )

    # The grace runs from when readers could see the change, and the write may take hours.
    run.write_state(state_as_of_now(), landed=state_as_of_now)


def doomed_on_arrival(
    run: RunWriter, passed: Sequence[SaveAttempt], retention: Retention
) -> list[SaveAttempt]:
    """Of saves that a later commit has passed, those that retention would delete at once."""
    if not (run.state and passed and retention.max_to_keep):
        return []
    retired = set(_sort_out(run.state, passed, retention, Pins(run.store))[1].retired)
    return [save for save in passed if save.step in retired]


def place_files(run: RunWriter, uploader: Uploader, staged: StagedCheckpoint) -> None:
    """Only the files, which no job will take for a commit that was cut short."""
    despite_races(lambda: _place_files(run, uploader, staged, marked=False))


def _place_files(
    run: RunWriter, uploader: Uploader, staged: StagedCheckpoint, marked: bool
) -> None:
    """The caller knows that no committed step has these names."""
    store, save = run.store, staged.save
    # A job that takes over deletes our parts, so do not send them again.
    run.ownership.confirm()
    existing = list_files(store, save.prefix)
    # Files that an interrupted commit placed stay. Another checkpoint is set aside whole, but
    # for a worker's shard of ours that has no other copy.
    is_another = names.INDEX in existing and not holds(
        store, existing[names.INDEX], staged.index_file
    )
    placed = {
        file.suffix: existing[file.suffix]
        for file in staged.files
        if holds(store, existing.get(file.suffix), file)
        and (not is_another or (file.remote is not None and store.stat(file.remote) is None))
    }
    unplaced = [file for file in staged.files if file.suffix not in placed]
    sources = uploader.finish(save, [*unplaced, *staged.companions])
    # Side by side, since in a storm every round of requests costs a backoff.
    checks: list[Callable[[], object]]
    checks = [run.ownership.confirm, functools.partial(run.require_not_overtaken, save.prefix)]
    if marked:
        mark = mark_name(staged, generation_of(run.state_file.info))
        checks.append(lambda: store.write(mark, Body.of_bytes(b""), ABSENT))
    run.workers.run_all(checks)

    foreign = [info for suffix, info in existing.items() if suffix not in placed]
    if foreign:
        where = run.set_aside(foreign, f"uncommitted-{save.step}")
        message = f"Other files named {save.prefix} were in the way. They are in {where}."
        run.journal.tell("set_aside", message, step=save.step)
        run.ownership.confirm()

    # First, so that no whole step is without them. No committed step has these names yet.
    for companion in staged.companions:
        replaced = generation_of(store.stat(companion.suffix))
        run.ownership.confirm()
        store.compose(companion.suffix, sources[companion.suffix], replaced, consume=True)

    def place(suffix: str) -> None:
        if suffix in placed:
            run.renew(placed[suffix])
        else:
            store.compose(f"{save.prefix}.{suffix}", sources[suffix], ABSENT, consume=True)

    run.workers.run_all(
        functools.partial(place, file.suffix) for file in staged.files if file != staged.index_file
    )
    run.ownership.confirm()
    place(names.INDEX)


def _sort_out(
    state: State, saves: Sequence[SaveAttempt], retention: Retention, pins: Container[str]
) -> tuple[list[tuple[str, float]], Verdict]:
    """What is listed with `saves` added, as (prefix, time), and what retention makes of that."""
    every = [*zip(state.paths, state.timestamps), *((save.prefix, save.time) for save in saves)]
    listed = sorted(every, key=lambda item: step_of(item[0]))[-_MAX_LISTED:]
    return listed, apply_retention(
        retention,
        [(step_of(prefix), time) for prefix, time in listed],
        {step_of(prefix) for prefix, _ in listed if prefix in pins},
        saves[0].time if state.last_preserved is None else state.last_preserved,
    )
