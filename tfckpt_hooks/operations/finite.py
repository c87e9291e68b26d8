"""Finds the weights of a stored checkpoint that hold NaN or infinity."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import floats, meta, names
from tfckpt_hooks.formats.tensors import is_optimizer_state
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import OnProgress
from tfckpt_hooks.operations.tensors import ranges_of, read_tensors
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.checkpoint import Checkpoint, family
from tfckpt_hooks.run.holds import holding
from tfckpt_hooks.run.inventory import RunView
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.transfer.scan import Piece, Scanner


@dataclasses.dataclass(eq=False)
class FiniteScan:
    """Finds weights with NaN, or with an infinity that the oldest checkpoint lacks.

    The weights are what `.meta` calls trainable. Without one they are all but the optimizer's
    state, and an infinite scalar is taken for a tracker.
    """

    _connection: Connection
    _view: RunView
    _progress: OnProgress
    _told: set[str] = dataclasses.field(default_factory=set)

    def nonfinite(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        _, tensors = read_tensors(self._view.reader, checkpoint)
        every = {tensor.name for tensor in tensors}
        trainable = self._trainable(checkpoint) & every
        weights = trainable or {name for name in every if not is_optimizer_state(name, every)}
        worst = self._scan(checkpoint, weights)
        infinite = {
            tensor.name
            for tensor in tensors
            if worst.get(tensor.name) == floats.INFINITE and (trainable or tensor.shape)
        }
        older = family(self._view.checkpoints, checkpoint.basename)
        oldest = next((one for one in older if one.has_all_files), checkpoint)
        if infinite:
            at_first = worst if oldest == checkpoint else self._scan(oldest, infinite)
            exempt = {name for name in infinite if at_first.get(name)}
            infinite -= exempt
            if exempt - self._told:
                self._told |= exempt
                logger.warning(
                    "Taken as infinite by design, since even %s, the oldest, has that: %s. If it "
                    "is not by design, the run had diverged by then.",
                    *(oldest.prefix, some_of(sorted(exempt))),
                )
        return tuple(sorted(infinite | {n for n, value in worst.items() if value == floats.NAN}))

    def last_finite(self) -> Checkpoint:
        """Returns the newest whole and finite checkpoint, up to the state file's latest."""
        view = self._view
        named = [one.step for one in view.steps if one.prefix == view.latest_prefix]
        for one in reversed([s for s in view.steps if not named or s.step <= named[0]]):
            if view.reader.examine(one).whole and not self.nonfinite(one):
                return one
        raise CheckpointError(
            f"{view.location} has no whole checkpoint with finite weights, so nothing was "
            "changed. `tfckpt verify --finite` names the tensors."
        )

    def _trainable(self, checkpoint: Checkpoint) -> set[str]:
        info, store = checkpoint.files.get(names.META), self._connection.store
        with contextlib.suppress(FormatError):
            if info and not info.gzipped:
                return meta.trainable_names(functools.partial(store.read, info), info.size)
        return set()

    def _scan(self, checkpoint: Checkpoint, wanted: set[str]) -> dict[str, int]:
        index, tensors = read_tensors(self._view.reader, checkpoint)
        chosen = [t for t in tensors if t.name in wanted and t.dtype in floats.FLOATS]
        stored = ranges_of(self._view.reader, checkpoint, index, chosen)
        ranges = [
            stored[part.key]._replace(number=position)
            for position, tensor in enumerate(chosen)
            for part in tensor.parts
        ]
        values: dict[Piece, int] = {}  # A piece that is read again replaces its first verdict.

        def judge(arrived: list[tuple[Piece, memoryview]]) -> None:
            for piece, data in arrived:
                dtype = chosen[piece.byte_range.number].dtype
                values[piece] = floats.worst_value(bytes(data), dtype)

        connection, size = self._connection, sum(byte_range.size for byte_range in ranges)
        activity = f"Reading {checkpoint.prefix}"
        with reporting(connection.clock, self._progress, activity, size) as progress:
            scanner = Scanner(connection.store, connection.pool, progress, judge)
            with holding(connection, [checkpoint.prefix]):
                scanner.scan(ranges, "Run `tfckpt repair` first")
        by_value = sorted(values.items(), key=lambda item: item[1])
        return {chosen[piece.byte_range.number].name: value for piece, value in by_value}
