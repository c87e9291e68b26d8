"""Yields a run's checkpoints as they are committed, and keeps each from deletion while in use."""

from __future__ import annotations

import contextlib
from typing import Generator, Iterator

from tfckpt_hooks.errors import RetriesExhausted, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.operations.listing import list_checkpoints
from tfckpt_hooks.operations.results import CheckpointInfo
from tfckpt_hooks.policy.retention import UNSCORED
from tfckpt_hooks.run.ownership import new_id
from tfckpt_hooks.run.reader import HOLD_SECONDS, RunReader
from tfckpt_hooks.runtime.clock import Cancelled
from tfckpt_hooks.runtime.threads import repeating
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import Body, generation_of

_POLL_SECONDS = 5.0
_HOLD = Body.of_bytes(records.EMPTY_RECORD)


def follow(
    connection: Connection, reader: RunReader, timeout: float, skipping: bool = False
) -> Generator[CheckpointInfo, None, None]:
    """An outage is waited out. It raises only if the `timeout` ends in one.

    If `skipping`, it yields only the latest, after those that retention keeps for their score.
    """
    clock, generation = connection.clock, -1
    seen: set[tuple[str, float]] | None = None  # With the time, as a rollback saves a step anew.
    give_up = clock.monotonic() + timeout
    while True:
        try:
            info, state, problem, _ = reader.read_state()
            if state is None and seen is None:
                logger.warning(
                    "Waiting for a checkpoint in %s, whose state file cannot be used: %s.",
                    connection.location,
                    problem,
                )
                seen = set()
            if state and generation_of(info) != generation:
                listed = set(map(names.prefix_of, (state.latest, *state.paths)))
                found = [c for c in list_checkpoints(connection, reader) if c.name in listed]
                if not any(c.name == names.prefix_of(state.latest) for c in found):
                    logger.warning(
                        "The state file of %s names %r, which is not in that folder. Only the "
                        "folder's own checkpoints are followed.",
                        connection.location,
                        state.latest,
                    )
                if skipping:
                    found = [
                        c
                        for c in found
                        if c.name == names.prefix_of(state.latest) or UNSCORED in c.kept_for
                    ]
                    seen = seen or set()
                if seen is None:
                    earlier = listed - {names.prefix_of(state.latest)}
                    seen = {(c.name, c.saved) for c in found if c.name in earlier}
                for checkpoint in [c for c in found if c.whole and (c.name, c.saved) not in seen]:
                    with _holding(connection, checkpoint.name):
                        still = reader.find(checkpoint.name)
                        if still and still.has_all_files:
                            yield checkpoint
                        else:
                            logger.warning("%s was deleted before its turn.", checkpoint.name)
                    seen.add((checkpoint.name, checkpoint.saved))
                    give_up = clock.monotonic() + timeout
                is_settled = all(checkpoint.whole for checkpoint in found if checkpoint.latest)
                generation = generation_of(info) if is_settled else -1
                if is_settled and generation != generation_of(reader.stat(names.STATE)):
                    continue
        except RetriesExhausted as error:
            if clock.monotonic() >= give_up:
                raise
            logger.warning("%s. Still following the run.", error)
        if clock.monotonic() >= give_up:
            return
        clock.sleep(min(_POLL_SECONDS, give_up - clock.monotonic()))


@contextlib.contextmanager
def _holding(connection: Connection, prefix: str) -> Iterator[None]:
    store, clock = connection.brief_store, connection.clock
    name, refused = f"{names.HOLDS}{prefix}@{new_id(connection.rng)}", False

    def renew() -> None:
        nonlocal refused
        try:
            store.write(name, _HOLD, generation_of(store.stat(name)))
        except StoreError as error:
            if not refused:
                logger.warning("%s may be deleted while it is in use: %s.", prefix, error)
            refused = True

    renew()
    try:
        with repeating(clock, "hold", HOLD_SECONDS / 10, renew, lambda error: None):
            yield
    finally:
        with contextlib.suppress(StoreError, Cancelled):  # It expires by itself.
            for info in list(store.list(names.HOLDS)):
                if info.name == name or store.now() - info.updated > HOLD_SECONDS:
                    store.delete(info.name, info.generation)
