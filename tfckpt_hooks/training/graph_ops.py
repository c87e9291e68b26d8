"""Everything that is added to the training graph, all at once and before the first session."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.training import internals, plan
from tfckpt_hooks.training.capture import Route
from tfckpt_hooks.training.direct_route import DirectRoute
from tfckpt_hooks.training.gather_route import GatherRoute
from tfckpt_hooks.training.local_route import LocalRoute
from tfckpt_hooks.training.options import Options
from tfckpt_hooks.training.route_choice import choose_route, is_remote
from tfckpt_hooks.training.snapshot import Snapshot

_INDEX_BYTES_PER_TENSOR = 256  # Beside its name; generous, as it only books disk room.
_MANIFEST_BYTES = 32 * 1024


class GraphOps:
    def __init__(
        self, saver: Any, target: str, options: Options, writer: Writer, meta_graph: bytes | None
    ) -> None:
        saved = plan.saved_tensors(saver)
        self.copies = options.snapshot
        self.meta_graph = meta_graph
        self.tensor_bytes = sum(item.fixed_size for item in saved)
        index_bytes = sum(2 * len(item.name) + _INDEX_BYTES_PER_TENSOR for item in saved)
        self.other_bytes = index_bytes + _MANIFEST_BYTES + len(meta_graph or b"")
        to_bucket = writer.location.bucket is not None
        self.route_name, self.reason = choose_route(
            options.route, target, self.tensor_bytes, to_bucket
        )
        remote = is_remote(target)
        groups = plan.shards_by_host(saved) if remote else plan.shards_by_size(saved)
        with internals.free_of_context(), tf.name_scope("tfckpt/"):
            self.snapshot = Snapshot(groups, options.snapshot, remote)
            self.route = self._make_route(writer)

    def __str__(self) -> str:
        return f'{format_size(self.tensor_bytes)} by route "{self.route_name}" ({self.reason})'

    def _make_route(self, writer: Writer) -> Route:
        if self.route_name == "local":
            return LocalRoute(self.snapshot.shards)
        if self.route_name == "gather":
            return GatherRoute(self.snapshot.shards)
        return DirectRoute(self.snapshot.shards, writer)
