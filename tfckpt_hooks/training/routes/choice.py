"""Which way bytes leave the snapshot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Collection

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.pieces import connections_used
from tfckpt_hooks.policy.thresholds import DEFAULT, Thresholds
from tfckpt_hooks.policy.units import format_size

if TYPE_CHECKING:
    from tfckpt_hooks.publish.background import BackgroundPublisher
    from tfckpt_hooks.stage.queue import StageQueue
    from tfckpt_hooks.storage.connection import Connection
    from tfckpt_hooks.training.routes.base import Route
    from tfckpt_hooks.training.snapshot.graph import SnapshotGraph

ROUTES = ("auto", "local", "gather", "direct")


def is_remote(target: str) -> bool:
    """Tells whether the session's target is another process. A variable's `device` may not tell."""
    return target not in ("", "local")


def choose_route(
    asked: str,
    target: str,
    host_sizes: Collection[int],
    to_bucket: bool,
    rate: RateLimit,
    fits_stage: bool = True,
    limits: Thresholds = DEFAULT,
) -> tuple[str, str]:
    """Returns the route, and the reason for it. The one with more connections measures faster."""
    if asked == "local" and is_remote(target):
        raise SettingError(
            f'route="local" cannot work: the variables live on workers behind {target}, which do '
            'not see staging_dir. Use route="auto".'
        )
    if asked == "direct" and not to_bucket:
        raise SettingError('route="direct" needs a gs:// model_dir. Use route="auto".')
    if asked != "auto":
        return asked, "as set"
    if to_bucket and not fits_stage:
        return "direct", "the stage has no room for it"
    if not is_remote(target):
        return "local", "the variables live in this process"
    state = f"{format_size(sum(host_sizes))} of state lives on remote workers"
    if not to_bucket:
        return "gather", f"{state}, which may not see model_dir"
    if sum(host_sizes) > limits.most_to_gather:
        return "direct", f"{state}, too much to pass through this client"
    theirs = sum(connections_used(size, rate.connections_per_host) for size in host_sizes)
    if theirs > rate.max_concurrency:
        return "direct", f"{state}, which have more connections than this client"
    return "gather", f"{state}, little enough to fetch"


def build_route(
    name: str,
    graph: SnapshotGraph,
    rate: RateLimit,
    connection: Connection,
    background: BackgroundPublisher,
) -> Route:
    """Adds the route's ops. It imports TensorFlow, which the choice alone does not need."""
    from tfckpt_hooks.training.routes import direct, gather, host_writer, local

    segments, board = graph.shards, graph.board
    if name == "local":
        return local.LocalRoute(segments, board, connection.clock)
    gathering = gather.GatherRoute(segments, board, connection.clock)
    if name == "gather":
        return gathering
    writers = [
        host_writer.HostWriter(segment, rate.connections_per_host, board) for segment in segments
    ]
    reader, health, fits_stage = background.reader, background.health, background.queue.could_fit
    return direct.DirectRoute(segments, writers, gathering, connection, reader, health, fits_stage)


def check_room(queue: StageQueue, graph: SnapshotGraph, route: str, to_bucket: bool) -> None:
    """Refuses a stage that is too small for the route, or warns of what that costs."""
    size = graph.checkpoint_bytes
    if route != "direct":
        remedy = ' Or set route="direct", which needs no room for the weights.'
        queue.require_room_for(size, remedy=remedy if to_bucket else "")
    elif not queue.could_fit(size):
        queue.require_room_for(graph.other_bytes, is_essential=True)
        logger.warning(
            "A checkpoint needs %s, but %s. So the hosts write each one straight to the bucket. "
            "That gives up the stage's help in an outage: a snapshot then waits in memory, where "
            "a kill loses it, and training pauses at the next save. A larger stage mends that.",
            *(format_size(size), queue.describe_room()),
        )
