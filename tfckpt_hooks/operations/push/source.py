"""Chooses and verifies the checkpoints to copy, and presents them as if they were staged."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Callable, Container, Iterator, NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, NotFound, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import manifest, names
from tfckpt_hooks.formats.manifest import MANIFEST, SaveAttempt, StagedCheckpoint, StagedFile
from tfckpt_hooks.formats.rereading import Evidence, Unsteady, read_until_agreed
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import OnProgress
from tfckpt_hooks.operations.verify import examine_all
from tfckpt_hooks.policy.pacing import RateLimit, part_size
from tfckpt_hooks.policy.units import MIB, some_of
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.holds import holding
from tfckpt_hooks.run.inventory import RunView, input_state_file, take_inventory
from tfckpt_hooks.run.reader import RunReader, reader_of
from tfckpt_hooks.run.scores import Scores, scores_of
from tfckpt_hooks.run.small_objects import despite_races
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.stage.checks import find_contradiction, find_local_damage
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.store import ObjectInfo

OPERATIVE_CONFIG = "operative_config.gin"
_MAX_CONFIG_BYTES = 16 * MIB


class Source(NamedTuple):
    steps: list[StagedCheckpoint]  # All whole.
    latest: str | None  # The prefix that a copy is to load.
    is_chosen: bool  # With --step.
    operative_config: bytes | None
    input_states: Sequence[StagedCheckpoint] = ()  # The input pipelines', oldest first.
    pinned: Container[str] = ()  # Prefixes.
    read_scores: Callable[[str], Scores] = lambda prefix: {}
    unlisted: Container[str] = ()  # No job deletes these, so none may at the destination.


@contextlib.contextmanager
def reading_folder(
    source: Connection, choice: str | None, progress: OnProgress
) -> Iterator[Source]:
    """Verifies what `push` is to send: one step's folder from a stage, or a run's checkpoints."""
    folder = Path(source.location.path)
    if (folder / MANIFEST).is_file() and (folder / names.INDEX).is_file():
        yield _read_loose_step(folder, choice)
        return
    if not folder.exists():
        raise SettingError(f"{folder} does not exist. Give a staging_dir or a checkpoint folder.")
    view = take_inventory(reader_of(source), source.location).require_run()
    found = view.remaining if choice is None else [view.require(choice)]
    if not found:
        raise SettingError(f"{folder} holds no checkpoints. Give the folder that does.")
    latest = _latest_of(view) if choice is None else found[0].prefix
    with holding(source, [one.prefix for one in found]):
        yield check_source(source, Chosen(found, latest, choice is not None, view), progress)


class Chosen(NamedTuple):
    checkpoints: list[Checkpoint]
    latest: str | None
    by_name: bool
    view: RunView
    problems: tuple[str, ...] = ()


def choose(reader: RunReader, location: Location, choice: str | None, every: bool) -> Chosen:
    """Chooses the latest checkpoint, unless there is a `choice` or `every` one is wanted."""
    if every and choice is not None:
        raise SettingError("Give either a step (--step) or all (--all), not both.")
    view = take_inventory(reader, location).require_run()
    if choice is not None:
        one = view.require(choice)
        return Chosen([one], one.prefix, True, view)
    found = view.checkpoints
    latest = _latest_of(view) or (found[0].prefix if len(found) == 1 else None)
    is_a_guess = view.latest_prefix not in (None, latest)
    chosen = [one for one in found if one.prefix == latest and not is_a_guess]
    chosen = view.remaining if every else chosen
    if not chosen:
        known = some_of([view.handle(one) for one in reversed(found)]) or "none"
        raise SettingError(f"{location} names no checkpoint that it has. Give --step: {known}.")
    return Chosen(chosen, latest, False, view)


@contextlib.contextmanager
def choosing_and_holding(
    connection: Connection, reader: RunReader, choice: str | None, every: bool
) -> Iterator[Chosen]:
    """Chooses as `choose` does, and keeps the choice from deletion."""

    def attempt() -> tuple[Chosen, contextlib.ExitStack]:
        chosen = choose(reader, connection.location, choice, every)
        prefixes = [one.prefix for one in chosen.checkpoints]
        with contextlib.ExitStack() as holds:
            if holds.enter_context(holding(connection, prefixes)):
                stem = prefixes[0] if len(prefixes) == 1 else ""
                there = {info.name for info in reader.objects(stem, False)}
                for index in filter(None, (one.index_file for one in chosen.checkpoints)):
                    if index.name not in there:
                        raise NotFound(f"{reader.url(index.name)} was deleted a moment ago")
            return chosen, holds.pop_all()

    chosen, holds = despite_races(attempt)
    with holds:
        yield less_the_damaged(connection, reader_of(connection), chosen) if every else chosen


def less_the_damaged(connection: Connection, reader: RunReader, chosen: Chosen) -> Chosen:
    """Returns the choice without the checkpoints that are not whole, but for the latest.

    One that lacks files may be in mid-commit, so only the others count as `problems`.
    """
    kept, problems = list(chosen.checkpoints), []
    others = [one for one in kept if one.prefix != chosen.latest]
    for one, verdict in examine_all(connection, reader, others, None):
        if verdict.problems and len(kept) > 1:
            kept = [other for other in kept if other.prefix != one.prefix]
            if one.has_all_files:
                problems.append(f"{one.prefix} is left out: {verdict.objection}.")
            else:
                logger.warning("%s lacks files, and is left out.", one.prefix)
    return chosen._replace(checkpoints=kept, problems=tuple(problems))


def check_source(connection: Connection, chosen: Chosen, on_progress: OnProgress) -> Source:
    """Verifies the chosen checkpoints, and gathers what goes along with them."""
    reader, pool, inputs = chosen.view.reader, connection.pool, []
    size, folder = sum(one.size for one in chosen.checkpoints), Path(reader.url(""))
    with reporting(connection.clock, on_progress, "Checking the source", size) as progress:
        verified = {c.prefix: _verified(reader, pool, c, progress) for c in chosen.checkpoints}
        for one in _input_states_of(chosen):
            if reader.examine(one, read_step=False).whole:
                inputs.append(_as_staged(_verified(reader, pool, one, progress), folder))
            else:
                logger.warning("%s is not whole, so the copy lacks that input state.", one.prefix)
    scored = {names.checkpoint_of(info.name) for info in reader.objects(names.METRICS)}
    return Source(
        steps=[_as_staged(one, folder) for one in verified.values()],
        latest=chosen.latest,
        is_chosen=chosen.by_name,
        operative_config=read_config(reader),
        input_states=inputs,
        unlisted=verified.keys() - (chosen.view.state.listed if chosen.view.state else set()),
        pinned=chosen.view.pinned(),
        read_scores=lambda prefix: scores_of(reader, verified[prefix]) if prefix in scored else {},
    )


def read_config(reader: RunReader) -> bytes | None:
    info = reader.stat(OPERATIVE_CONFIG)
    if info and (info.size > _MAX_CONFIG_BYTES or info.gzipped):
        logger.warning("%s is compressed or over 16 MiB, and is left out.", OPERATIVE_CONFIG)
        return None
    return b"".join(reader.read_chunks(info, 0, info.size)) if info else None


def _input_states_of(chosen: Chosen) -> list[Checkpoint]:
    """Returns the chosen steps' input states, and with the latest those that it resumes from."""
    view, steps = chosen.view, {one.step for one in chosen.checkpoints}
    named = set()
    if chosen.latest == view.latest_prefix:
        for basename in {one.basename for one in view.input_states}:
            state = view.reader.read_state(input_state_file(basename)).state
            named.add(names.prefix_of(state.latest) if state else None)
    return [one for one in view.input_states if one.step in steps or one.prefix in named]


def _latest_of(view: RunView) -> str | None:
    """Returns what TensorFlow loads from the run, or if that is nothing, its newest step."""
    is_here = view.state and not view.reader.other_folder(view.state.latest)
    if is_here and any(one.prefix == view.latest_prefix for one in view.checkpoints):
        return view.latest_prefix  # Unjudged, since listing its tensors must read no shard.
    latest = view.latest()
    if latest.elsewhere and latest.may_load:
        raise CheckpointError(
            f"The state file of {view.location} names {latest.elsewhere}, in another folder, so a "
            "copy would load other weights. Give that folder, or choose a checkpoint with --step."
        )
    if latest.target and latest.target.is_here and latest.target.checkpoint:
        return latest.target.checkpoint.prefix
    retiring = view.retiring
    return next((one.prefix for one in reversed(view.steps) if one.prefix not in retiring), None)


def _verified(
    reader: RunReader, pool: ThreadPool, listed: Checkpoint, bytes_read: Progress
) -> Checkpoint:
    """Verifies a checkpoint, and returns it with its CRCs and only the shards of its index."""

    def with_crc(info: ObjectInfo) -> ObjectInfo:
        info = info._replace(crc=reader.crc_of(info))
        bytes_read.advance(info.size)
        return info

    def attempt(evidence: Evidence) -> dict[str, ObjectInfo]:
        infos = pool.run_all(functools.partial(with_crc, info) for info in listed.files.values())
        files = dict(zip(listed.files, map(evidence.note, infos)))
        verdict = reader.examine(listed._replace(files=files), read_step=False)
        if not verdict.whole:
            state = "is not whole" if verdict.problems else "cannot be checked"
            raise FormatError(f"{state}: {verdict.objection}")
        return files

    try:
        files = read_until_agreed(attempt)
    except FormatError as error:
        problem = "reads differently each time" if isinstance(error, Unsteady) else error
        raise CheckpointError(
            f"{listed.prefix} in {reader.url('').rstrip('/')} {problem}. Nothing was copied. "
            "Choose a whole checkpoint with --step."
        ) from None
    shards = reader.read_index(files[names.INDEX]).shard_count
    own = {names.INDEX, names.META, *(names.data_suffix(n, shards) for n in range(shards))}
    return listed._replace(files={suffix: info for suffix, info in files.items() if suffix in own})


def _as_staged(one: Checkpoint, folder: Path) -> StagedCheckpoint:
    files = sorted(StagedFile(suffix, i.size, i.crc or 0) for suffix, i in one.files.items())
    # The same bytes get the same part names, so a second push finds what the first sent.
    content = repr([(file.suffix, file.size, file.crc) for file in files])
    save_id = hashlib.sha256(content.encode()).hexdigest()[:16]
    size = part_size(one.size, RateLimit().max_concurrency)
    save = SaveAttempt(one.prefix, one.step, save_id, one.updated, size, folder, f"{one.prefix}.")
    return StagedCheckpoint("", save, tuple(files))


def _read_loose_step(folder: Path, choice: str | None) -> Source:
    """Reads one step's folder, which is in a stage, was set aside, or was copied out."""
    if (folder / manifest.NONFINITE).exists():
        raise CheckpointError(f"{folder} cannot be pushed: its weights are not finite.")
    try:
        staged = manifest.read_manifest(folder)
    except FormatError as error:
        raise CheckpointError(f"{folder} cannot be pushed: {error}.") from error
    if choice not in (None, str(staged.save.step), staged.save.prefix):
        raise SettingError(f"{folder} holds step {staged.save.step}. Leave --step out.")
    remote = any(file.remote for file in staged.files)
    problem = "its shards are not on this machine" if remote else find_local_damage(staged)
    problem = problem or find_contradiction(staged)
    if problem:
        raise CheckpointError(f"{folder} cannot be pushed: {problem}.")
    return Source([staged], staged.save.prefix, True, _staged_config(folder))


def _staged_config(step_folder: Path) -> bytes | None:
    """Returns the job's config from the stage that holds that folder, if one does."""
    stage = Stage(step_folder.resolve().parent.parent, Disk())
    for path in (stage.side / f"{OPERATIVE_CONFIG}@whole", stage.folder / OPERATIVE_CONFIG):
        if stage.steps.is_dir() and path.is_file() and path.stat().st_size <= _MAX_CONFIG_BYTES:
            return path.read_bytes()
    return None
