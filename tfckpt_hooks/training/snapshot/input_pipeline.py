"""The input pipeline's state: taken with the snapshot, and committed with the weights.

Its own Saver would write from a worker straight to the bucket, and on a schedule of its own. The
files are the ones that it writes, so stock TensorFlow resumes from them too.
"""

from __future__ import annotations

import collections
from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.formats.segments import joined_index
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches.other_savers import InputHook
from tfckpt_hooks.training.restoring.attempts import read_patiently
from tfckpt_hooks.training.routes.gather import Fetcher
from tfckpt_hooks.training.snapshot import plan
from tfckpt_hooks.training.snapshot.plan import Segment
from tfckpt_hooks.training.snapshot.snapshot import InputFailed, Snapshot
from tfckpt_hooks.training.snapshot.switchboard import Switchboard

# A buffer keeps a failed read among its elements, under such a key. Every session that restored
# that state would fail again at the same batch.
_ERROR_KEY, _OUTAGE = b"error_message", b"retry attempts failed"


def serialized_states(hook: InputHook) -> list[plan.Saved]:
    """Returns each iterator's state as a string, since a variant cannot be fetched."""
    states = []
    for item in plan.saved_tensors(hook.saver):
        with tf.device(item.tensor.device):
            states.append(item._replace(tensor=tf.io.serialize_tensor(item.tensor)))
    return states


def _holds_an_error(state: bytes) -> bool:
    return _ERROR_KEY in state and _OUTAGE in state


class InputPipeline:
    """Saves and restores one hook's iterators. `segments` are copies of `serialized_states`."""

    def __init__(self, hook: InputHook, segments: list[Segment], board: Switchboard) -> None:
        self.has_failed = False  # Whether a snapshot has shown it, since the last look.
        self._refused: tuple[Any, int] | None = None
        self._hook = hook
        self._fetchers = [(segment, Fetcher(segment, board)) for segment in segments]

    def contains_an_error(self, session: Any) -> bool:
        """Tells whether the live state holds a failed read. The snapshot stays as it is."""
        states = session.run(
            [item.tensor for segment, _ in self._fetchers for item in segment.items]
        )
        self.has_failed = False
        return any(map(_holds_an_error, states))

    def add_to(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        pending.reserve(sum(snapshot.size_of(segment) for segment, _ in self._fetchers))
        shards: dict[int, list[bytes]] = collections.defaultdict(list)
        indexes = {}
        for segment, fetcher in self._fetchers:
            writer = bundle.ShardWriter(shards[segment.id.shard].append)
            indexes[segment.id] = writer.index
            with snapshot.working_on(segment, pending.save.folder):
                for position, (serialized,) in fetcher.pieces(snapshot):
                    if _holds_an_error(serialized):
                        self._refuse_once(snapshot)
                        return
                    writer.add_serialized_variants(segment.items[position].name, serialized)
        prefix = f"{self._hook.basename}-{snapshot.step}"
        for shard, chunks in shards.items():
            pending.add_companion(f"{prefix}.{names.data_suffix(shard, len(shards))}", chunks)
        pending.add_companion(f"{prefix}.{names.INDEX}", [serialize_index(joined_index(indexes))])
        pending.add_companion(self._hook.state_name, [serialize_state(State(prefix, (prefix,)))])

    def _refuse_once(self, snapshot: Snapshot) -> None:
        """Gives the snapshot up, unless it is this step's second in a session: training's last."""
        step = snapshot.step
        if (snapshot.session, step) != self._refused:
            self._refused, self.has_failed = (snapshot.session, step), True
            raise InputFailed("its input's state holds a failed read")
        logger.warning("step %d is saved without the input's state, which has failed.", step)

    def restore(self, session: Any, step: int, connection: Connection, reader: RunReader) -> None:
        """Restores the state of that step, and waits out an outage, as the hook would not."""
        path = self._find(reader, step)
        if path is not None:
            read_patiently(connection, f"restore {path}", lambda: self._hook.restore(session, path))

    def _find(self, reader: RunReader, step: int) -> str | None:
        """Returns the path of this very step's state, or else of the one that stock would take."""
        own = f"{self._hook.basename}-{step}"
        if reader.stat(f"{own}.{names.INDEX}"):
            return reader.url(own)
        state = reader.read_state(self._hook.state_name).state
        latest = names.prefix_of(state.latest) if state else None
        if latest and reader.stat(f"{latest}.{names.INDEX}"):
            logger.warning(
                "The input pipeline was not saved at step %d. It goes on from %s, as it would "
                "without this package, so some batches are skipped or repeated.",
                step,
                reader.url(latest),
            )
            return reader.url(latest)
        return None
