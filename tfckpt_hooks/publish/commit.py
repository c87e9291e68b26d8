"""Gives an uploaded step its final names: data and `.meta`, then `.index`, then the state file."""

from __future__ import annotations

import functools
from typing import Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import Retention, apply_retention
from tfckpt_hooks.publish.manifest import Save, StagedFile, StagedStep
from tfckpt_hooks.publish.ownership import despite_races, generation_of
from tfckpt_hooks.publish.run import Run, step_of
from tfckpt_hooks.publish.survey import list_files, list_pins
from tfckpt_hooks.publish.upload import Uploader
from tfckpt_hooks.storage.store import ObjectInfo, Store

_MAX_LISTED = 50_000  # Keeps the state file well inside its size limit.


def commit(run: Run, uploader: Uploader, staged: StagedStep, retention: Retention) -> None:
    if run.state and staged.save.step <= step_of(run.state.latest):
        raise CheckpointError(f"the run is at step {step_of(run.state.latest)} already")
    place_files(run, uploader, staged)
    pinned = list_pins(run.store) if retention.max_to_keep else set()
    earlier = run.state.retiring if run.state else ()
    state = _advance(run.state, staged.save, retention, pinned, run.clock.time())
    run.write_state(state)
    # The grace runs from when readers could see the change, and the write may have taken hours.
    unlisted = [(prefix, run.clock.time()) for prefix, _ in state.retiring[len(earlier) :]]
    run.state = state._replace(retiring=(*earlier, *unlisted))


def place_files(run: Run, uploader: Uploader, staged: StagedStep) -> None:
    """A commit short of the state file. The caller knows that no whole step has these names."""
    despite_races(lambda: _place_files(run, uploader, staged))


def holds(store: Store, info: ObjectInfo | None, file: StagedFile) -> bool:
    return info is not None and (info.size, store.crc_of(info)) == (file.size, file.crc)


def _place_files(run: Run, uploader: Uploader, staged: StagedStep) -> None:
    store, save = run.store, staged.save
    run.ownership.confirm()  # A job that takes over deletes our parts, so do not send them again.
    existing = list_files(store, save.prefix)
    # Files that an interrupted commit placed are composed onto themselves, which fences them.
    placed = {
        file.suffix: existing[file.suffix]
        for file in staged.files
        if holds(store, existing.get(file.suffix), file)
    }
    unplaced = [file for file in staged.files if file.suffix not in placed]
    sources = uploader.finish(save, [*unplaced, *staged.companions])
    # Side by side, since in a storm every round of requests costs a backoff.
    checks: list[Callable[[], object]]
    checks = [run.ownership.confirm, functools.partial(run.require_not_overtaken, save.prefix)]
    run.workers.run_all(checks)

    foreign = [info for suffix, info in existing.items() if suffix not in placed]
    if foreign:
        where = run.set_aside(foreign, f"uncommitted-{save.step}")
        message = f"Files of an uncommitted step {save.step} were in the way. They are in {where}."
        run.journal.tell("set_aside", message, step=save.step)
        run.ownership.confirm()

    # First, so that no whole step is without them. No committed step has these names yet.
    for companion in staged.companions:
        replaced = generation_of(store.stat(companion.suffix))
        run.ownership.confirm()
        store.compose(companion.suffix, sources[companion.suffix], replaced, consume=True)

    def place(suffix: str) -> None:
        old = placed.get(suffix)
        parts = [old] if old else sources[suffix]
        store.compose(f"{save.prefix}.{suffix}", parts, generation_of(old), consume=not old)

    run.workers.run_all(
        functools.partial(place, file.suffix) for file in staged.files if file != staged.index_file
    )
    run.ownership.confirm()
    place(names.INDEX)


def _advance(
    old: State | None, save: Save, retention: Retention, pinned: set[int], now: float
) -> State:
    old = old or State("")
    listed = [*zip(old.paths, old.timestamps), (save.prefix, save.time)][-_MAX_LISTED:]
    verdict = apply_retention(
        retention,
        [(step_of(prefix), time) for prefix, time in listed],
        pinned,
        save.time if old.last_preserved is None else old.last_preserved,
    )
    staying = set(verdict.listed)
    doomed = {step for step in verdict.retired if step > old.keep_through}
    paths, timestamps = zip(*(item for item in listed if step_of(item[0]) in staying))
    retiring = [(prefix, now) for prefix, _ in listed if step_of(prefix) in doomed]
    return old._replace(
        latest=save.prefix,
        paths=paths,
        timestamps=timestamps,
        last_preserved=verdict.last_preserved,
        retiring=(*old.retiring, *retiring),
    )
