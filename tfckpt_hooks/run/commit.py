"""Gives an uploaded step its final names: data and `.meta`, then `.index`, then the state file."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Collection, Sequence

from tfckpt_hooks.errors import CheckpointError, StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint
from tfckpt_hooks.formats.names import step_of
from tfckpt_hooks.formats.segments import by_final_file
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.policy.retention import RetentionPlan, SaverRetention, apply_retention
from tfckpt_hooks.run.checkpoint import mark_name
from tfckpt_hooks.run.keeping import gather_facts, warn_if_scores_lag
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body, generation_of
from tfckpt_hooks.transfer.upload import Transfer

_NONFINITE_KEPT = 3
_MAX_LISTED = 50_000  # Keeps the state file well inside its size limit.
_CLOCK_PRECISION = 2.0


class Committer:
    def __init__(
        self, writer: RunWriter, reader: RunReader, uploader: Transfer, connection: Connection
    ) -> None:
        self._writer = writer
        self._reader = reader
        self._uploader = uploader
        self._store, self._pool = connection.store, connection.pool
        self._clock, self._events = connection.clock, connection.events

    def commit(
        self, staged: StagedCheckpoint, retention: SaverRetention, deleted: Collection[str]
    ) -> None:
        """Commits a step, and retires those that no rule keeps. Those `deleted` leave the ledger.

        A step older than the latest is only listed.
        """
        save, old = staged.save, self._writer.state or State("")
        if save.step in map(step_of, old.paths):
            raise CheckpointError(f"the run was at step {save.step} already")
        self.place_files(staged, marked=True)
        state, plan = self._plan(old, [save], retention, warn=True)
        ledger = [entry for entry in old.retiring if entry[0] not in deleted]
        now = max([self._store.now(), *(since for _, since in ledger)])  # See `landed_at`.
        doomed = {step for step in plan.retired if step > old.keep_through}
        ledger += [(path, now) for path in state.paths if step_of(path) in doomed]
        leaving = {*plan.preserved, *plan.retired}
        state = state.without({path for path in state.paths if step_of(path) in leaving})
        listed = state.listed
        unscheduled = tuple(item for item in state.unscheduled if item[0] in listed)
        self._writer.write_state(state._replace(retiring=tuple(ledger), unscheduled=unscheduled))

    def doomed_on_arrival(
        self, passed: Sequence[SaveAttempt], retention: SaverRetention
    ) -> set[int]:
        """Returns the steps of those `passed` saves that retention would delete at once."""
        state = self._writer.state
        if not (state and passed and (retention.max_to_keep or any(s.is_timed for s in passed))):
            return set()
        retired = self._plan(state, passed, retention)[1].retired
        return {save.step for save in passed}.intersection(retired)

    def keep_aside(self, staged: StagedCheckpoint) -> str:
        """Stores a checkpoint where TensorFlow can load it and no job looks. Returns its path."""
        save, store = staged.save, self._store
        sources, stem = self._uploader.finish(save, staged.files), save.aside + save.prefix
        for suffix in sorted(sources, key=lambda suffix: suffix == names.INDEX):
            store.compose(f"{stem}.{suffix}", sources[suffix], ABSENT, consume=True)
        with contextlib.suppress(StoreError):
            self._delete_earlier_nonfinite()
        return store.url(stem)

    def _delete_earlier_nonfinite(self) -> None:
        """Deletes all but the newest few diverged checkpoints, since a job may keep diverging."""
        files = sorted(self._store.list(names.NONFINITE), key=lambda info: -info.updated)
        folders = list(dict.fromkeys(names.split_path(info.name)[0] for info in files))
        for info in files:
            if names.split_path(info.name)[0] in folders[_NONFINITE_KEPT:]:
                self._store.delete(info.name, info.generation)

    def place_files(self, staged: StagedCheckpoint, marked: bool = False) -> None:
        """Gives the files their final names. Only if `marked` would a restart finish the commit."""
        despite_races(lambda: self._place_files(staged, marked))

    def _plan(
        self, old: State, saves: Sequence[SaveAttempt], rules: SaverRetention, warn: bool = False
    ) -> tuple[State, RetentionPlan]:
        """Returns the state with `saves` listed, and what retention then makes of that list."""
        skew = self._store.now() - self._clock.time()  # Stored times are on the bucket's clock.
        added = [(s.prefix, s.time + (skew if abs(skew) > _CLOCK_PRECISION else 0)) for s in saves]
        every = sorted([*zip(old.paths, old.timestamps), *added], key=lambda item: step_of(item[0]))
        paths, times = zip(*every[-_MAX_LISTED:])
        unscheduled = (
            *old.unscheduled,
            *((save.prefix, save.unscheduled) for save in saves if save.unscheduled),
        )
        state = old._replace(
            latest=paths[-1], paths=paths, timestamps=times, unscheduled=unscheduled
        )
        facts = gather_facts(self._reader, self._pool, state, rules, warn)
        since = added[0][1] if old.last_preserved is None else old.last_preserved
        plan = apply_retention(rules, facts, zip(map(step_of, paths), times), since)
        if warn:
            warn_if_scores_lag(rules, facts, plan.listed)
        return state._replace(last_preserved=plan.last_preserved), plan

    def _place_files(self, staged: StagedCheckpoint, marked: bool) -> None:
        """Tries once to place the files. The caller knows that no committed one has their names."""
        store, reader, writer, save = self._store, self._reader, self._writer, staged.save
        # A job that takes over deletes our parts, so do not send them again.
        writer.ownership.confirm()
        existing = reader.files_of(save.prefix)
        # Files that an interrupted commit placed stay. Another checkpoint is set aside whole, but
        # for a worker's shard of ours that has no other copy.
        index = existing.get(names.INDEX)
        is_another = index is not None and not reader.matches(index, staged.index_file)
        files = by_final_file(staged.files)
        placed = {
            file.suffix: existing[file.suffix]
            for file, segments in files.items()
            if reader.matches(existing.get(file.suffix), file)
            and (not is_another or any(s.remote and not store.stat(s.remote) for s in segments))
        }
        unplaced = [one for file in files if file.suffix not in placed for one in files[file]]
        sources = self._uploader.finish(save, [*unplaced, *staged.companions])
        # Side by side, since in a storm every round of requests costs a backoff.
        checks: list[Callable[[], object]]
        checks = [writer.ownership.confirm, lambda: writer.require_not_overtaken(save.prefix)]
        if marked:
            mark = mark_name(staged, writer.state_generation)
            checks.append(lambda: store.write(mark, Body.of_bytes(b""), ABSENT))
        self._pool.run_all(checks)

        foreign = [info for suffix, info in existing.items() if suffix not in placed]
        if foreign:
            where = writer.set_aside(foreign, f"uncommitted-{save.step}")
            message = f"Other files named {save.prefix} were in the way. They are in {where}."
            self._events.tell("set_aside", message, step=save.step)
            writer.ownership.confirm()

        # First, so that no whole checkpoint is without them.
        is_behind = writer.state is not None and save.step < step_of(writer.state.latest)
        for companion in staged.companions:
            if is_behind and companion.suffix.startswith(names.STATE):
                continue
            replaced = generation_of(store.stat(companion.suffix))
            writer.ownership.confirm()
            store.compose(companion.suffix, sources[companion.suffix], replaced, consume=True)

        def place(suffix: str) -> None:
            if suffix in placed:
                writer.renew(placed[suffix])
            else:
                store.compose(f"{save.prefix}.{suffix}", sources[suffix], ABSENT, consume=True)

        others = [file.suffix for file in files if file.suffix != names.INDEX]
        self._pool.run_all(functools.partial(place, suffix) for suffix in others)
        writer.ownership.confirm()
        place(names.INDEX)
