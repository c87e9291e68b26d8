"""Everything that a save adds to the training graph, all at once and before the first session."""

from __future__ import annotations

import collections
from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.patches import loop as internals
from tfckpt_hooks.training.patches.input_hook import InputHook
from tfckpt_hooks.training.patches.masters import Masters
from tfckpt_hooks.training.routes.base import Route, Snapshot, SnapshotLost
from tfckpt_hooks.training.routes.choice import choose_route, is_remote
from tfckpt_hooks.training.routes.direct import DirectRoute
from tfckpt_hooks.training.routes.gather import GatherRoute
from tfckpt_hooks.training.routes.local import LocalRoute
from tfckpt_hooks.training.settings import Options
from tfckpt_hooks.training.snapshot import plan
from tfckpt_hooks.training.snapshot.copies import SnapshotCopies
from tfckpt_hooks.training.snapshot.input_pipeline import InputPipeline, serialized_states
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.tf_errors import brief, session_is_gone

_INDEX_BYTES_PER_TENSOR = 256  # Beside its name; generous, as it only books disk room.
_MANIFEST_BYTES = 32 * 1024


class SnapshotGraph:
    """Two fetch signatures in all: the snapshot's, and the switchboard's."""

    def __init__(
        self,
        loop: internals.TrainingLoop,
        saver: Any,
        input_hooks: list[InputHook],
        options: Options,
        writer: BackgroundPublisher,
        meta_graph: bytes | None,
    ) -> None:
        saved = plan.saved_tensors(saver)
        self.copies = options.snapshot
        self.masters = Masters(loop.mesh_listeners)
        self.meta_graph = meta_graph
        self.tensor_bytes = sum(item.fixed_size for item in saved)
        index_bytes = sum(2 * len(item.name) + _INDEX_BYTES_PER_TENSOR for item in saved)
        self.other_bytes = index_bytes + _MANIFEST_BYTES + len(meta_graph or b"")
        to_bucket = writer.location.bucket is not None
        placer = plan.Placer(is_remote(loop.target), loop.master_task)
        host_sizes: collections.Counter[str] = collections.Counter()
        for item in saved:
            host_sizes[placer.host_of(item)] += item.fixed_size
        self.route_name, self.reason = choose_route(
            options.route, loop.target, host_sizes.values(), to_bucket, writer.settings.rate
        )
        with internals.free_of_context(), tf.name_scope("tfckpt/"):
            self.snapshot, self.board = SnapshotCopies(placer), Switchboard()
            self.shards = self.snapshot.add(
                placer.shards(saved, self.route_name),
                lambda item: options.snapshot and not self.masters.hold(item.tensor),
            )
            self.route = self._make_route(writer)
            self.input_pipelines = []
            for hook in input_hooks:
                groups = placer.shards(serialized_states(hook), "gather")
                shards = self.snapshot.add(groups, lambda item: True)
                self.input_pipelines.append(InputPipeline(hook, shards, self.board))
        self._warm_session: Any = None

    def __str__(self) -> str:
        return f'{format_size(self.tensor_bytes)} by route "{self.route_name}" ({self.reason})'

    def warm_up(self, capture: Snapshot) -> None:
        if self._warm_session is not capture.session:
            self.board.warm_up(capture)
            self._warm_session = capture.session

    def fill(self, pending: PendingCheckpoint, capture: Snapshot) -> None:
        try:
            self.warm_up(capture)
        except tf.errors.OpError as error:  # Any other comes again in the route, which knows best.
            if session_is_gone(error, tried_enough=False):
                raise SnapshotLost(f"a host is out of reach ({brief(error)})") from error
        for pipeline in self.input_pipelines:
            pipeline.add_to(pending, capture)
        self.route.fill(pending, capture)

    def _make_route(self, writer: BackgroundPublisher) -> Route:
        if self.route_name == "local":
            return LocalRoute(self.shards, self.board)
        if self.route_name == "gather":
            return GatherRoute(self.shards, self.board)
        return DirectRoute(self.shards, self.board, writer)
