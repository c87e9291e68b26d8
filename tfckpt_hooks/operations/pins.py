"""Pins and unpins checkpoints. That takes no ownership, so a running job goes on."""

from __future__ import annotations

import functools
import re

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.results import PinResult
from tfckpt_hooks.run.inventory import RunView
from tfckpt_hooks.run.small_objects import despite_races, update
from tfckpt_hooks.storage.store import Store


def pin(store: Store, view: RunView, choice: str) -> PinResult:
    found = view.require(choice)
    name, label = names.PINS + view.handle(found), view.label(found)
    if not found.has_all_files:
        raise CheckpointError(f"{label} lacks files. Pin one that `tfckpt ls` calls whole.")
    changed = store.stat(name) is None
    update(store, name, lambda old: None if old else b"")
    still = view.reader.find(found.prefix)
    if not (still and still.has_all_files):
        _remove(store, name)
        raise CheckpointError(f"{label} was deleted before the pin took hold. Pin another.")
    if changed and found.prefix in view.retiring:
        logger.warning(
            "%s was retiring, and a delete that has begun is not stopped. Check with "
            "`tfckpt ls` in a minute.",
            label,
        )
    if store.stat(names.OWNER) is None:
        logger.warning("Only jobs that use tfckpt-hooks heed pins, and none has run here yet.")
    return PinResult(found.number, label, pinned=True, changed=changed)


def unpin(store: Store, view: RunView, choice: str) -> PinResult:
    pins = {info.name[len(names.PINS) :] for info in store.list(names.PINS)}
    number = int(choice) if re.fullmatch("[0-9]{1,19}", choice) else None
    label = choice if number is None else f"step {number}"
    wanted = {choice, str(number)}  # The checkpoint itself may be gone.
    try:
        found = view.require(choice)
        number, wanted = found.number, view.pin_names(found)
    except SettingError:
        if number is None and choice not in pins:
            raise
    for name in wanted & pins:
        despite_races(functools.partial(_remove, store, names.PINS + name))
    return PinResult(number, label, pinned=False, changed=bool(wanted & pins))


def _remove(store: Store, name: str) -> None:
    info = store.stat(name)
    if info:
        store.delete(name, info.generation)
