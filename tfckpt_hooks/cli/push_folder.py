"""Adds local checkpoints to a run. It deletes none, and never moves the state file backwards."""

from __future__ import annotations

import functools
import shlex
from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import Inventory, take_inventory
from tfckpt_hooks.cli.progress import BYTES, progress
from tfckpt_hooks.cli.push_common import Outcome, UploadMeter, diagnose_destination
from tfckpt_hooks.cli.push_source import OPERATIVE_CONFIG, Source
from tfckpt_hooks.cli.state_check import check_state
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.run import mend
from tfckpt_hooks.run.checkpoint import family
from tfckpt_hooks.run.commit import place_files
from tfckpt_hooks.run.diagnosis import pointing_at
from tfckpt_hooks.run.integrity import holds
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.reader import Named
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo
from tfckpt_hooks.transfer.upload import Uploader


class _Plan(NamedTuple):
    missing: list[StagedCheckpoint]
    sends_config: bool
    old_config: ObjectInfo | None
    latest: str | None  # The prefix that the state file is to name; None to leave it alone.
    state_lags: bool
    obstacle: str | None  # What keeps the state file from naming a checkpoint that loads.
    kept: str | None  # What the state file goes on naming, in place of SOURCE's latest.


def push_folder(connection: Connection, source: Source) -> Outcome:
    plan = _plan(connection, source)
    if plan.missing or plan.sends_config or plan.state_lags:
        run = connection.new_run()
        connection.take_over(run)
        run.load_state()
        plan = _plan(connection, source)  # A job may have committed before the takeover.
        # First, since an eval that sees a new step reads the config at once.
        if plan.sends_config and source.operative_config is not None:
            _send_config(run, source.operative_config, plan.old_config)
        _send_steps(connection, run, plan.missing)
        despite_races(lambda: _write_state(connection, run, source, plan))
    if plan.obstacle:
        raise CheckpointError(plan.obstacle)
    if plan.kept is not None and source.latest is not None:
        command = ["tfckpt", "repair", str(connection.location), "--step", source.latest, "--yes"]
        logger.warning(
            "The state file still names %s. To load SOURCE's latest instead: %s",
            plan.kept,
            shlex.join(command),
        )
    published = [staged.save.prefix for staged in plan.missing]
    present = sorted({staged.save.prefix for staged in source.steps}.difference(published))
    return Outcome(published, present, names.prefix_of(plan.kept) if plan.kept else plan.latest, [])


def _plan(connection: Connection, source: Source) -> _Plan:
    inventory = take_inventory(connection)
    diagnose_destination(connection, inventory)
    missing = _find_missing(connection, inventory, source)
    check = check_state(connection.examiner, inventory)
    latest = _choose_latest(connection, inventory, check.named, source)
    kept = obstacle = None
    if latest is None and check.named and check.named.verdict.may_load:
        kept = check.named.path
    elif latest is None and source.latest is not None:
        obstacle = (
            f"The steps are in DIR, but its state file names {inventory.latest_prefix}, which is "
            "not whole, and push does not move that backwards. Run `tfckpt repair`."
        )
    is_named = latest == inventory.latest_prefix and not (check.problem or check.elsewhere)
    old_config, config = connection.store.stat(OPERATIVE_CONFIG), source.operative_config
    sends_config = config is not None
    if config is not None and old_config:
        # The config that is there stays, unless it is SOURCE that brings the latest step.
        leads = any(staged.save.prefix == latest for staged in missing)
        sends_config = leads and connection.store.crc_of(old_config) != Body.of_bytes(config).crc
    lags = latest is not None and not is_named
    return _Plan(missing, sends_config, old_config, latest, lags, obstacle, kept)


def _choose_latest(
    connection: Connection, inventory: Inventory, named: Named | None, source: Source
) -> str | None:
    """A run that loads is only ever moved on, to a later step of the same Saver."""
    latest = source.latest
    if latest is None:
        return None
    own = names.prefix_of(named.path) if named and named.is_here else ""
    if named and named.verdict.may_load:
        if (
            own == latest
            or _is_later(latest, own)
            or (source.is_chosen and not inventory.checkpoints)
        ):
            return latest
        return own if _is_later(own, latest) else None
    if _is_later(own, latest):
        return None
    pushed = {staged.save.prefix for staged in source.steps}
    later = [
        c for c in inventory.checkpoints if c.prefix not in pushed and _is_later(c.prefix, latest)
    ]
    return next((c.prefix for c in reversed(later) if connection.examiner.examine(c).whole), latest)


def _is_later(one: str, other: str) -> bool:
    """Only among the numbered checkpoints of one Saver."""
    (basename, step), (its_basename, its_step) = names.split_prefix(one), names.split_prefix(other)
    return basename == its_basename and step > its_step != names.NO_STEP


def _find_missing(
    connection: Connection, inventory: Inventory, source: Source
) -> list[StagedCheckpoint]:
    wanted = {staged.save.prefix: staged for staged in source.steps}
    namesakes = [step for step in inventory.checkpoints if step.prefix in wanted]
    for step, verdict in check_steps(connection, namesakes):
        # An index holds every tensor's checksum, so whole steps with equal indexes are equal.
        if not verdict.problems and not holds(
            connection.store, step.index_file, wanted.pop(step.prefix).index_file
        ):
            raise CheckpointError(
                f"{connection.location} has a different {inventory.label(step)}, and a whole step "
                "is never rewritten, so nothing was pushed. Give another DIR."
            )
    return list(wanted.values())


def _send_config(run: RunWriter, config: bytes, old: ObjectInfo | None) -> None:
    if old:
        where = run.set_aside([old], "replaced-config")
        logger.warning("The %s that was there is now in %s.", OPERATIVE_CONFIG, where)
    run.store.write(OPERATIVE_CONFIG, Body.of_bytes(config), ABSENT)


def _send_steps(connection: Connection, run: RunWriter, steps: list[StagedCheckpoint]) -> None:
    store = connection.store
    uploader = Uploader(store, connection.workers, connection.clock)
    meter = UploadMeter(uploader)
    with progress("Uploading", sum(staged.size for staged in steps), BYTES, meter.value):
        for staged in steps:
            place_files(run, uploader, staged)
            uploader.forget(staged.save)
            meter.step_done(staged.size)
            save = staged.save
            label = save.prefix if save.step == names.NO_STEP else f"step {save.step}"
            logger.info("%s uploaded: %s.", label, format_size(staged.size))
            connection.workers.run_all(
                functools.partial(store.delete, info.name, info.generation)
                for info in store.list(save.parts)
            )
    store.remove_empty_folders(names.PARTS)


def _write_state(connection: Connection, run: RunWriter, source: Source, plan: _Plan) -> None:
    """Names the latest, and lists the pushed steps that come before it."""
    if plan.latest is None:
        return
    stored, checkpoints = run.load_state(), take_inventory(connection).checkpoints
    by_prefix = {checkpoint.prefix: checkpoint for checkpoint in checkpoints}
    latest = by_prefix.get(plan.latest)
    if latest is None:
        raise CheckpointError(f"{plan.latest} was deleted from DIR during the push. Push again.")
    pushed = [by_prefix[s.save.prefix] for s in source.steps if s.save.prefix in by_prefix]
    diagnosis = pointing_at(stored, family(checkpoints, latest.basename), latest)._replace(
        unlisted=pushed
    )
    just_placed = {staged.save.prefix for staged in plan.missing}
    if not diagnosis.state_names_newest and latest.prefix not in just_placed:
        run.fence(latest)
    run.swap_state(mend.sound_state(diagnosis, connection.clock.time()))
