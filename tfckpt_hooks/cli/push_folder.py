"""Adds local checkpoints to a run. It deletes none, and never moves the state file backwards."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.damage import check_steps
from tfckpt_hooks.cli.inventory import Inventory, take_inventory
from tfckpt_hooks.cli.progress import BYTES, progress
from tfckpt_hooks.cli.push_common import Outcome, UploadMeter, diagnose_destination
from tfckpt_hooks.cli.push_source import OPERATIVE_CONFIG, Source
from tfckpt_hooks.cli.state_check import points_elsewhere
from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.log import logger
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish import mend
from tfckpt_hooks.publish.commit import holds, place_files
from tfckpt_hooks.publish.manifest import StagedStep
from tfckpt_hooks.publish.ownership import despite_races
from tfckpt_hooks.publish.run import Run, step_of
from tfckpt_hooks.publish.upload import Uploader
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo


class _Plan(NamedTuple):
    missing: list[StagedStep]
    sends_config: bool
    old_config: ObjectInfo | None
    state_lags: bool
    named_step: int  # What the state file names in this run, or -1.
    newest_step: int  # The newest whole one there, or -1.


def push_folder(connection: Connection, source: Source) -> Outcome:
    plan = _plan(connection, source)
    latest = plan.named_step
    if plan.missing or plan.sends_config or plan.state_lags:
        run = connection.new_run()
        connection.take_over(run)
        run.load_state()
        plan = _plan(connection, source)  # A job may have committed before the takeover.
        # First, since an eval that sees a new step reads the config at once.
        if plan.sends_config and source.operative_config is not None:
            _send_config(run, source.operative_config, plan.old_config)
        _send_steps(connection, run, plan.missing)
        latest = despite_races(lambda: _advance_state(connection, run, source, plan))
    elif plan.newest_step < plan.named_step:
        raise _state_is_ahead(plan.named_step)
    published = [staged.save.step for staged in plan.missing]
    present = sorted({staged.save.step for staged in source.steps} - set(published))
    return Outcome(published, present, latest if latest >= 0 else None, [])


def _plan(connection: Connection, source: Source) -> _Plan:
    inventory = take_inventory(connection)
    if inventory.steps and inventory.basename != source.basename:
        raise SettingError(
            f"{connection.location} holds checkpoints named {inventory.basename}, and SOURCE's are "
            f"named {source.basename}. One state file cannot serve both, so give another DIR."
        )
    newest = diagnose_destination(connection, inventory).newest
    missing = _find_missing(connection, inventory, source)
    newest_step = newest.step if newest else -1
    named_step, last = _named_step(inventory), source.steps[-1].save.step
    old_config, config = connection.store.stat(OPERATIVE_CONFIG), source.operative_config
    sends_config = config is not None
    if config is not None and old_config:
        # The config that is there stays, unless it is SOURCE that brings the newest step.
        leads = source.steps[-1] in missing and last > newest_step
        sends_config = leads and connection.store.crc_of(old_config) != Body.of_bytes(config).crc
    return _Plan(missing, sends_config, old_config, named_step < last, named_step, newest_step)


def _find_missing(connection: Connection, inventory: Inventory, source: Source) -> list[StagedStep]:
    wanted = {staged.save.prefix: staged for staged in source.steps}
    namesakes = [step for step in inventory.steps if step.prefix in wanted]
    for step, problems in check_steps(connection, namesakes):
        # An index holds every tensor's checksum, so whole steps with equal indexes are equal.
        if not problems and not holds(
            connection.store, step.index_file, wanted.pop(step.prefix).index_file
        ):
            raise CheckpointError(
                f"{connection.location} has a different step {step.step}, and a whole step is "
                "never rewritten, so nothing was pushed. Give another DIR, or roll this one back "
                "with `tfckpt repair --step`."
            )
    return list(wanted.values())


def _named_step(inventory: Inventory) -> int:
    state = inventory.stored.state
    if state is None or points_elsewhere(state.latest, inventory.location):
        return -1
    return step_of(state.latest)


def _send_config(run: Run, config: bytes, old: ObjectInfo | None) -> None:
    if old:
        where = run.set_aside([old], "replaced-config")
        logger.warning("The %s that was there is now in %s.", OPERATIVE_CONFIG, where)
    run.store.write(OPERATIVE_CONFIG, Body.of_bytes(config), ABSENT)


def _send_steps(connection: Connection, run: Run, steps: list[StagedStep]) -> None:
    store = connection.store
    uploader = Uploader(store, connection.workers, connection.clock)
    meter = UploadMeter(uploader)
    with progress("Uploading", sum(staged.size for staged in steps), BYTES, meter.value):
        for staged in steps:
            place_files(run, uploader, staged)
            uploader.forget(staged.save)
            meter.step_done(staged.size)
            logger.info("step %d uploaded: %s.", staged.save.step, format_size(staged.size))
            connection.workers.run_all(
                functools.partial(store.delete, info.name, info.generation)
                for info in store.list(staged.save.parts)
            )


def _advance_state(connection: Connection, run: Run, source: Source, plan: _Plan) -> int:
    """Lists the pushed steps, and names the newest whole one. Returns the step it names."""
    stored = run.load_state()
    inventory = take_inventory(connection)._replace(stored=stored)
    diagnosis = diagnose_destination(connection, inventory)
    newest = diagnosis.newest
    if newest is None or newest.step < _named_step(inventory):
        raise _state_is_ahead(_named_step(inventory))
    if stored.state:
        pushed = (staged.save.prefix for staged in source.steps)
        listing = stored.state._replace(paths=(*stored.state.paths, *pushed))
        diagnosis = diagnosis._replace(stored=stored._replace(state=listing))
    just_placed = {staged.save.prefix for staged in plan.missing}
    if not diagnosis.state_names_newest and newest.prefix not in just_placed:
        run.fence(newest)
    run.write_state(mend.sound_state(diagnosis, connection.clock.time()))
    return newest.step


def _state_is_ahead(step: int) -> CheckpointError:
    return CheckpointError(
        f"The steps are in DIR, but its state file names step {step}, which is not whole, and push "
        "does not move that backwards. Run `tfckpt repair`."
    )
