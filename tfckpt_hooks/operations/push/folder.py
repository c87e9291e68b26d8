"""Adds checkpoints to a run. It deletes none, and never moves the state file backwards."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.push.source import OPERATIVE_CONFIG, Source
from tfckpt_hooks.operations.results import OnProgress, PushResult
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.operations.verify import examine_all
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.run.commit import Committer
from tfckpt_hooks.run.diagnosis import Diagnosis, repair_command
from tfckpt_hooks.run.inventory import RunView, input_state_file, take_inventory
from tfckpt_hooks.run.reader import StateTarget, reader_of
from tfckpt_hooks.run.scores import add_scores, scores_of
from tfckpt_hooks.run.small_objects import despite_races, update
from tfckpt_hooks.run.writer import RunWriter, take_over
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, delete_all
from tfckpt_hooks.transfer.upload import Transfer


class _Plan(NamedTuple):
    missing: list[StagedCheckpoint]
    missing_inputs: list[StagedCheckpoint]
    sends_config: bool
    old_config: ObjectInfo | None
    latest: str | None  # The prefix that the state file is to name; None to leave it alone.
    state_lags: bool
    obstacle: str | None  # What keeps the state file from naming a checkpoint that loads.
    kept: str | None  # What the state file goes on naming, in place of SOURCE's latest.


@dataclasses.dataclass(eq=False)
class FolderPush:
    """Brings a verified source's checkpoints into a run, by any kind of transfer."""

    _connection: Connection
    _source: Source
    _transfer: Transfer
    _guard: JobGuard
    _progress: OnProgress

    def __post_init__(self) -> None:
        self._location, self._store = self._connection.location, self._connection.store
        self._reader = reader_of(self._connection)

    def run(self) -> PushResult:
        plan, source = self._plan(), self._source
        if plan.missing or plan.missing_inputs or plan.sends_config or plan.state_lags:
            self._transfer.require_room([*plan.missing_inputs, *plan.missing])
            with self._guard.taking_over():
                writer = take_over(self._reader, self._connection)
            writer.load_state()
            plan = self._plan()  # A job may have committed before the takeover.
            # First, since an eval that sees a new step reads the config at once.
            if plan.sends_config and source.operative_config is not None:
                self._send_config(writer, source.operative_config, plan.old_config)
            # The inputs' states first, so that no whole checkpoint is without them.
            self._send(writer, [*plan.missing_inputs, *plan.missing])
            self._name_input_states(plan)
            despite_races(lambda: self._write_state(writer, plan))
        self._bring_pins_and_scores()
        if plan.obstacle:
            raise CheckpointError(plan.obstacle)
        if source.latest is not None and (plan.kept or plan.latest) != source.latest:
            logger.warning(
                "The state file still names %s. To load the copy instead: %s --yes",
                plan.kept or plan.latest,
                repair_command(str(self._location), source.latest),
            )
        published = tuple(staged.save.prefix for staged in plan.missing)
        present = sorted({staged.save.prefix for staged in source.steps}.difference(published))
        latest = names.prefix_of(plan.kept) if plan.kept else plan.latest
        return PushResult(published, tuple(present), latest)

    def _plan(self) -> _Plan:
        reader, source = self._reader, self._source
        view = take_inventory(reader, self._location)
        diagnose_destination(view, view.basename)
        missing = self._find_missing(view)
        own = view.latest()
        latest = self._choose_latest(view, own.target)
        kept = obstacle = None
        if latest is None and own.target and own.may_load:
            kept = own.target.path
        elif latest is None and source.latest is not None:
            obstacle = (
                f"The files are copied, but the state file names {view.latest_prefix}, which "
                f"is not whole. To mend that: {repair_command(str(self._location))}"
            )
        is_named = latest == view.latest_prefix and not (own.problem or own.elsewhere)
        old_config, config = reader.stat(OPERATIVE_CONFIG), source.operative_config
        sends_config = config is not None
        if config is not None and old_config:
            # The config that is there stays, unless it is SOURCE that brings the latest step.
            leads = any(staged.save.prefix == latest for staged in missing)
            sends_config = leads and reader.crc_of(old_config) != Body.of_bytes(config).crc
        lags = latest is not None and not is_named
        arriving = {staged.save.step for staged in missing}
        inputs = [one for one in source.input_states if self._lacks(one, one.save.step in arriving)]
        return _Plan(missing, inputs, sends_config, old_config, latest, lags, obstacle, kept)

    def _lacks(self, input_state: StagedCheckpoint, is_step_new: bool) -> bool:
        """Says whether to send an input's state. Another stays, if the step's weights do."""
        index = self._reader.stat(f"{input_state.save.prefix}.{names.INDEX}")
        return not index or (
            is_step_new and not self._reader.matches(index, input_state.index_file)
        )

    def _choose_latest(self, view: RunView, named: StateTarget | None) -> str | None:
        """Returns the new latest. One that loads only ever moves on, within its family."""
        source, latest = self._source, self._source.latest
        if latest is None:
            return None
        own = names.prefix_of(named.path) if named and named.is_here else ""
        if named and named.verdict.may_load:
            is_first = source.is_chosen and not view.checkpoints
            if own == latest or _is_later(latest, own) or is_first:
                return latest
            return own if _is_later(own, latest) else None
        if _is_later(own, latest):
            return None
        pushed = {staged.save.prefix for staged in source.steps}
        others = [one for one in reversed(view.checkpoints) if one.prefix not in pushed]
        later = (one for one in others if _is_later(one.prefix, latest))
        return next((one.prefix for one in later if self._reader.examine(one).whole), latest)

    def _find_missing(self, view: RunView) -> list[StagedCheckpoint]:
        reader, wanted = self._reader, {s.save.prefix: s for s in self._source.steps}
        namesakes = [one for one in view.checkpoints if one.prefix in wanted]
        for one, verdict in examine_all(self._connection, reader, namesakes, self._progress):
            if verdict.problems:
                continue
            # An index holds every tensor's checksum, so whole ones with equal indexes are equal.
            if not reader.matches(one.index_file, wanted.pop(one.prefix).index_file):
                raise CheckpointError(
                    f"{self._location} has a different {view.label(one)}, and a whole "
                    "checkpoint is never rewritten, so nothing was copied. Choose another folder."
                )
        return list(wanted.values())

    def _send_config(self, writer: RunWriter, config: bytes, old: ObjectInfo | None) -> None:
        if old:
            where = writer.set_aside([old], "replaced-config")
            logger.warning("The %s that was there is now in %s.", OPERATIVE_CONFIG, where)
        self._store.write(OPERATIVE_CONFIG, Body.of_bytes(config), ABSENT)

    def _send(self, writer: RunWriter, missing: list[StagedCheckpoint]) -> None:
        store, size, transfer = self._store, sum(staged.size for staged in missing), self._transfer
        committer = Committer(writer, self._reader, transfer, self._connection)
        clock = self._connection.clock
        with reporting(clock, self._progress, transfer.activity, size, counted=transfer.total):
            for staged in missing:
                save = staged.save
                committer.place_files(staged)
                label = save.prefix if save.step == names.NO_STEP else f"step {save.step}"
                logger.info("%s copied: %s.", label, format_size(staged.size))
                delete_all(store, self._connection.pool, store.list(save.parts))
        store.remove_empty_folders(names.PARTS)

    def _name_input_states(self, plan: _Plan) -> None:
        """Points each input pipeline's state file at the state that goes with the latest."""
        if plan.latest is None or plan.latest != self._source.latest:
            return
        step = names.step_of(plan.latest)
        newest: dict[str, str] = {}
        for save in (staged.save for staged in self._source.input_states):
            basename = names.split_prefix(save.prefix)[0]
            if save.step <= step or names.step_of(newest.get(basename, "")) != step:
                newest[basename] = save.prefix
        for basename, prefix in newest.items():
            self._put(input_state_file(basename), serialize_state(State(prefix, (prefix,))))

    def _put(self, name: str, data: bytes) -> None:
        update(self._store, name, lambda old: data)

    def _bring_pins_and_scores(self) -> None:
        """Copies pins and scores, also of checkpoints that were there, without a takeover."""
        source, reader, store = self._source, self._reader, self._store
        view = take_inventory(reader, self._location)
        copied, pinned = {staged.save.prefix for staged in source.steps}, view.pinned()
        for one in (one for one in view.checkpoints if one.prefix in copied and one.index_file):
            if one.prefix in source.pinned and one.prefix not in pinned:
                self._put(names.PINS + view.handle(one), b"")
            scores = source.read_scores(one.prefix)
            if scores:  # Those that were recorded here may be newer.
                add_scores(store, reader, one, {**scores, **scores_of(reader, one)})

    def _write_state(self, writer: RunWriter, plan: _Plan) -> None:
        """Names the latest, and lists the pushed steps before it that the source lists."""
        if plan.latest is None:
            return
        stored = writer.load_state()
        view = take_inventory(self._reader, self._location)._replace(stored=stored)
        by_prefix = {checkpoint.prefix: checkpoint for checkpoint in view.checkpoints}
        latest = by_prefix.get(plan.latest)
        if latest is None:
            raise CheckpointError(f"{plan.latest} was deleted meanwhile. Try again.")
        prefixes = (staged.save.prefix for staged in self._source.steps)
        pushed = [
            by_prefix[p] for p in prefixes if p in by_prefix and p not in self._source.unlisted
        ]
        diagnosis = view.pointing_at(latest)
        just_placed = {staged.save.prefix for staged in plan.missing}
        if not diagnosis.state_names_newest and latest.prefix not in just_placed:
            writer.fence(latest)
        writer.swap_state(diagnosis._replace(unlisted=pushed).sound_state(self._store.now()))


def diagnose_destination(view: RunView, basename: str) -> Diagnosis:
    """Diagnoses the run, and refuses one in mid-rollback, which needs a plan and --yes."""
    diagnosis = view.diagnose(basename)
    if diagnosis.rolled_back:
        raise CheckpointError(
            f"The state file of {view.location} asks for a rollback that has not been "
            "carried out, so nothing was copied. Run `tfckpt repair` on it first."
        )
    return diagnosis


def _is_later(one: str, other: str) -> bool:
    """Tells whether `one` is a later step of the same Saver as `other`."""
    (basename, step), (its_basename, its_step) = names.split_prefix(one), names.split_prefix(other)
    return basename == its_basename and step > its_step != names.NO_STEP
