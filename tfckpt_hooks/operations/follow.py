"""Yields a run's checkpoints as they are committed, and keeps each from deletion while in use."""

from __future__ import annotations

import contextlib
from typing import Generator

from tfckpt_hooks.errors import NotFound, RetriesExhausted
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.operations import listing
from tfckpt_hooks.operations.results import CheckpointInfo
from tfckpt_hooks.operations.status import read_status
from tfckpt_hooks.policy.retention import UNSCORED
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.holds import holding
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo, generation_of

_POLL_SECONDS = 5.0


def follow(
    connection: Connection, reader: RunReader, timeout: float, skipping: bool = False
) -> Generator[CheckpointInfo, None, None]:
    """Yields the latest checkpoint, and then each new one. It raises only if it ends in an outage.

    If `skipping`, it yields only the latest, after those that retention keeps for their score.
    Otherwise it ends with a finished run. TensorFlow's iterator, which skips, waits on.
    """
    clock, news = connection.clock, _News(connection, reader, skipping)
    give_up = clock.monotonic() + timeout
    while True:
        try:
            # Asked first, since the last commit comes before the heartbeat that says so.
            is_finished = not skipping and _is_finished(connection, reader)
            for stored, checkpoint in news.look():
                with holding(connection, [checkpoint.name], in_any_run=True):
                    still = reader.find(checkpoint.name)
                    if still and still.has_all_files:
                        news.note(still)
                        yield checkpoint
                    else:
                        news.note(stored)
                        logger.warning("%s was deleted before its turn.", checkpoint.name)
                give_up = clock.monotonic() + timeout
            if news.has_more():
                continue
            if is_finished:
                return
        except RetriesExhausted as error:
            if clock.monotonic() >= give_up:
                raise
            news.look_again()
            logger.warning("%s. Still following the run.", error)
        if clock.monotonic() >= give_up:
            return
        clock.sleep(min(_POLL_SECONDS, give_up - clock.monotonic()))


def _is_finished(connection: Connection, reader: RunReader) -> bool:
    beat = reader.heartbeat()
    if beat is None or beat.state != records.FINISHED:
        return False
    return read_status(connection, reader, None).state == records.FINISHED  # Unless others save.


class _News:
    """Finds the whole checkpoints that a follower has not had yet."""

    def __init__(self, connection: Connection, reader: RunReader, skipping: bool) -> None:
        self._connection = connection
        self._reader = reader
        self._skipping = skipping
        self._is_first_look = True
        self._generation: int | None = None  # Of the state file that was last looked at.
        # With the index, since a rollback saves a step anew.
        self._seen: dict[str, ObjectInfo | None] = {}

    def look(self) -> list[tuple[Checkpoint, CheckpointInfo]]:
        """Returns the new checkpoints, oldest first."""
        info, state, problem, _ = self._reader.read_state()
        if state is None and self._is_first_look:
            logger.warning(
                "Waiting for a checkpoint in %s, whose state file cannot be used: %s.",
                self._connection.location,
                problem,
            )
        is_changed = generation_of(info) != self._generation
        self._generation = generation_of(info)
        found = self._committed() if state and is_changed else []
        if self._skipping:
            found = [(one, c) for one, c in found if c.latest or UNSCORED in c.kept_for]
        elif self._is_first_look:
            for one in (one for one, checkpoint in found if not checkpoint.latest):
                self.note(one)
        self._is_first_look = False
        return [(one, c) for one, c in found if c.whole and self._is_new(one)]

    def look_again(self) -> None:
        self._generation = None

    def has_more(self) -> bool:
        """Says whether the state file has changed since the last look."""
        known = self._generation
        return known is not None and known != generation_of(self._reader.stat(names.STATE))

    def note(self, checkpoint: Checkpoint) -> None:
        self._seen[checkpoint.prefix] = self._with_crc(checkpoint.index_file)

    def _committed(self) -> list[tuple[Checkpoint, CheckpointInfo]]:
        """Returns those that the state file lists, and the earlier ones of its family."""
        connection, reader = self._connection, self._reader
        view = take_inventory(reader, connection.location)
        state, latest = view.state, view.latest_prefix or ""
        if state is None:
            return []
        listed, (basename, step) = state.listed, names.split_prefix(latest)
        described = listing.describe(view, connection.pool, view.latest())
        found = [
            (one, checkpoint)
            for one, checkpoint in zip(view.checkpoints, described)
            if one.prefix in listed or (one.basename == basename and one.step < step)
        ]
        if not any(one.prefix == latest for one, _ in found):
            logger.warning(
                "The state file of %s names %r, which is not in that folder. Only the folder's "
                "own checkpoints are followed.",
                connection.location,
                state.latest,
            )
        if any(checkpoint.latest and not checkpoint.whole for _, checkpoint in found):
            self.look_again()
        return found

    def _is_new(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.prefix not in self._seen:
            return True
        seen, index = self._seen[checkpoint.prefix], checkpoint.index_file
        if seen is None or index is None or seen.generation == index.generation:
            return False
        index = self._with_crc(index)
        return index is not None and index.crc != seen.crc

    def _with_crc(self, index: ObjectInfo | None) -> ObjectInfo | None:
        with contextlib.suppress(NotFound):
            return index and index._replace(crc=self._reader.crc_of(index))
        return None
