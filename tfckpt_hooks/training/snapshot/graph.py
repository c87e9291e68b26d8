"""The ops that a snapshot adds to the training graph, all before the first session."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.patches.masters import Masters
from tfckpt_hooks.training.patches.other_savers import InputHook
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.training.snapshot.finite import FiniteCheck
from tfckpt_hooks.training.snapshot.input_pipeline import InputPipeline, serialized_states
from tfckpt_hooks.training.snapshot.plan import Placer, Saved, SnapshotCopies
from tfckpt_hooks.training.snapshot.snapshot import Snapshot, SnapshotLost
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.tf_errors import brief, session_is_gone

_INDEX_BYTES_PER_TENSOR = 256  # Beside its name; generous, as it only books disk room.
_MANIFEST_BYTES = 32 * 1024


class SnapshotGraph:
    """Adds a snapshot's ops. They have two fetch signatures: its own, and the switchboard's."""

    def __init__(
        self,
        placer: Placer,
        saved: list[Saved],
        route_name: str,
        masters: Masters,
        input_hooks: list[InputHook],
        meta_graph: bytes | None,
        settings: Settings,
    ) -> None:
        still, self.board = SnapshotCopies(placer), Switchboard()
        self.take, self.is_overwritten_by = still.take, masters.are_written_by
        copies = self.copies = settings.snapshot
        self.meta_graph = meta_graph
        self.tensor_bytes = sum(item.fixed_size for item in saved)
        index_bytes = sum(2 * len(item.name) + _INDEX_BYTES_PER_TENSOR for item in saved)
        self.other_bytes = index_bytes + _MANIFEST_BYTES + len(meta_graph or b"")
        self.checkpoint_bytes = self.tensor_bytes + self.other_bytes
        live = sum(
            item.fixed_size for item in saved if not (copies or masters.include(item.tensor))
        )
        self.is_cheap_to_call = live < MIB  # Every call on the board reads what has no copy.
        groups = placer.segments(saved, route_name)
        self.shards = still.add(groups, lambda item: copies and not masters.include(item.tensor))
        checked = self.shards if settings.on_nonfinite == "stop" else []
        self.find_nonfinite = FiniteCheck(checked, self.board).find
        self.input_pipelines = []
        for hook in input_hooks:
            segments = still.add(
                placer.segments(serialized_states(hook), "gather"), lambda item: True
            )
            self.input_pipelines.append(InputPipeline(hook, segments, self.board))
        self._warm_session: Any = None

    def warm_up(self, snapshot: Snapshot) -> None:
        if self._warm_session is not snapshot.session:
            self.board.warm_up(snapshot)
            self._warm_session = snapshot.session

    def prepare(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        """Warms the switchboard up and stages the input's state, ahead of the route's work."""
        try:
            self.warm_up(snapshot)
        except tf.errors.OpError as error:  # Any other comes again in the route, which knows best.
            if session_is_gone(error, tried_enough=False):
                raise SnapshotLost(f"a host is out of reach ({brief(error)})") from error
        for pipeline in self.input_pipelines:
            pipeline.add_to(pending, snapshot)
