"""Builds the parts of a job that need its graph, and puts them in the place of TensorFlow's."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Callable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.fallback import SLOWEST_SOUND_SPEED
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.policy.schedule import AUTO_SAVE_SECONDS, SaveClock
from tfckpt_hooks.policy.units import AUTO, format_size
from tfckpt_hooks.publish.background import Publishing
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.save_requests import SaveRequests
from tfckpt_hooks.runtime.threads import in_background, repeating
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import folder_within
from tfckpt_hooks.training.hook import CheckpointHook
from tfckpt_hooks.training.other_hooks import OtherHooks
from tfckpt_hooks.training.patches import summaries, tpu
from tfckpt_hooks.training.patches.loop import TrainingLoop, adding_our_ops
from tfckpt_hooks.training.patches.masters import Masters
from tfckpt_hooks.training.patches.other_savers import InputHook
from tfckpt_hooks.training.patches.restore_ops import restoring_through
from tfckpt_hooks.training.restoring.parallel import ParallelRestore
from tfckpt_hooks.training.routes.choice import build_route, choose_route, is_remote
from tfckpt_hooks.training.sessions import Sessions
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.training.sigterm import SigtermHandler
from tfckpt_hooks.training.snapshot import plan
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.snapshot.stalls import StallDetector
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.spares import Spares
from tfckpt_hooks.training.summaries.event_files import EventFiles
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries
from tfckpt_hooks.training.summaries.status import StatusSummaries
from tfckpt_hooks.training.tpu_loops import TpuLoops

_TICK = 0.5
_GRAPH_BYTES_PER_OP = 1024


class Installed(NamedTuple):
    """The parts of a job that come with its graph."""

    hook: CheckpointHook
    sessions: Sessions
    saver: SnapshotSaver
    status_summaries: StatusSummaries
    other_hooks: OtherHooks


@contextlib.contextmanager
def install(
    loop: TrainingLoop,
    settings: Settings,
    connection: Connection,
    parts: Publishing,
    sigterm: SigtermHandler,
    restorer: ParallelRestore,
    requests: SaveRequests,
    wait_for_commit: Callable[[], bool],
    end_trial: Callable[[], None],
    progress: JobProgress,
) -> Iterator[Installed]:
    reader, stage, queue, _, publisher, health, _, sender, background = parts
    location, clock, grace = connection.location, connection.clock, settings.shutdown_grace
    stock_saver = loop.build_saver()
    with contextlib.ExitStack() as undo:
        other_hooks = OtherHooks(
            loop, connection, publisher, settings.after_save, wait_for_commit, end_trial, progress
        )
        undo.enter_context(other_hooks.in_step())
        event_files = undo.enter_context(contextlib.closing(EventFiles(connection, sender)))
        undo.enter_context(summaries.staging_side_files(loop, location, event_files, sender))
        event_writer, meta_graph = event_files.writer_for(loop.save_dir), None
        if settings.save_graph and loop.saves_graph:
            # Before our ops are added, so that the stored graph is the stock one.
            meta_graph = summaries.stage_graph(stock_saver, sender, event_writer)

        inputs = [h for h in InputHook.among(loop.hooks) if folder_within(location, h.folder) == ""]
        saved, masters = plan.saved_tensors(stock_saver), Masters(loop.mesh_listeners)
        placer = plan.Placer(is_remote(loop.target), loop.master_task, connection.thresholds)
        sizes, to_bucket, rate = placer.host_sizes(saved), bool(location.bucket), settings.rate
        fits = queue.could_fit(_with_records(sum(sizes)))
        route_name, reason = choose_route(
            settings.route, loop.target, sizes, to_bucket, rate, fits, connection.thresholds
        )
        with adding_our_ops():
            graph = SnapshotGraph(
                placer,
                saved,
                route_name,
                settings.snapshot,
                masters,
                inputs,
                meta_graph,
                settings.on_nonfinite == "stop",
            )
            route = build_route(
                route_name, graph, rate, connection, reader, health, queue.could_fit
            )
            switchboard = graph.board if graph.is_cheap_to_call else Switchboard()
            host_summaries = HostSummaries(event_files, switchboard, loop.hooks, clock)
        _check_room(queue, graph, route_name, to_bucket)
        kept = stock_saver.saver_def
        rules, hours = publisher.retention.rules, kept.keep_checkpoint_every_n_hours
        keep, companions = max(0, kept.max_to_keep), tuple(hook.basename for hook in inputs)
        publisher.retention = SaverRetention(keep, hours * 3600, rules, companions)
        if rules and (rules.keep_best or rules.keep_every_steps) and kept.max_to_keep <= 0:
            logger.warning(
                "Every regular checkpoint is kept. For Retention, set keep_checkpoint_max."
            )
        sender.send()
        logger.info(
            'The staged checkpoint writer is active for %s: %s by route "%s" (%s), stage %s.',
            *(location, format_size(graph.tensor_bytes), route_name, reason, stage.folder),
        )

        stalls = StallDetector(clock, settings.retry.deadline, graph.shards, stage.steps)
        saver = SnapshotSaver(graph, route, background, health, stalls, connection, progress)
        status = StatusSummaries(progress, connection, event_writer.add_status)
        setter, tpu_loops = tpu.LoopSetter.among(loop.hooks), None
        if setter:
            tpu_loops = TpuLoops(loop, setter, progress, clock, settings.max_loop_time, grace)
            undo.enter_context(tpu_loops.installed())
        bucket = connection.health
        if to_bucket:
            read = functools.partial(connection.single_attempts.stat, names.OWNER)
            in_background(clock, "outage", lambda: bucket.watch_reads(read))

        def has_room() -> bool:
            return queue.has_room_to_spare(graph.tensor_bytes + graph.other_bytes)

        is_on = graph.copies and not other_hooks.prepare_for_saves()
        spares = Spares(loop, graph, saver, progress, bucket, clock, has_room, is_on, tpu_loops)
        sessions = Sessions(
            loop,
            graph,
            saver,
            spares,
            host_summaries,
            tpu_loops,
            progress,
            connection,
            reader,
            restorer,
            health,
            grace,
        )
        schedule = SaveClock(_save_interval(settings.save_every, loop, other_hooks))

        def is_time_to_save() -> bool:
            seconds = background.commit_seconds or graph.tensor_bytes / SLOWEST_SOUND_SPEED
            is_due = schedule.is_due(clock.monotonic(), saver.saved_at, seconds)
            # It must not push a regular checkpoint out of the stage, or make one wait.
            return is_due and (not queue.steps or has_room())

        undo.enter_context(loop.without_graph_files())
        # One of the other hooks initialises the iterators.
        first_save = undo.enter_context(loop.putting_off_the_first_save()) if inputs else None
        hook = CheckpointHook(
            loop,
            saver,
            spares,
            sessions,
            host_summaries,
            other_hooks,
            progress,
            connection.events,
            health,
            sigterm,
            requests,
            is_time_to_save,
            end_trial,
            first_save,
        )
        undo.enter_context(loop.replacing_save(stock_saver, hook.save_if_ours))
        for input_hook in inputs:
            undo.enter_context(input_hook.silenced())
        tpu.intercept_feed_errors(loop.hooks, sessions.handle_feed_error)
        undo.enter_context(
            tpu.watching_their_waits(loop.hooks, sessions.watched, sessions.wait_for_every_host)
        )
        undo.enter_context(restoring_through(loop.creator, restorer.prepare))
        undo.enter_context(loop.wrapping_restore(sessions.restore))
        undo.enter_context(loop.with_our_listener_first())
        undo.enter_context(loop.gating_evaluation(hook.evaluate))
        undo.enter_context(loop.saving_at_graceful_shutdown(hook.save_and_stage))
        # They use neither bucket nor disk, which can hang.
        undo.enter_context(repeating(clock, "stalls", _TICK, saver.supervise, health.fail))
        undo.enter_context(repeating(clock, "status", _TICK, status.record_if_due, health.fail))
        undo.enter_context(repeating(clock, "spares", _TICK, spares.stage_if_overdue, health.fail))
        undo.callback(sessions.close)
        loop.add_hook(hook)
        yield Installed(hook, sessions, saver, status, other_hooks)


def _with_records(tensor_bytes: int) -> int:
    """Returns a generous guess at a checkpoint's size, before its graph is serialised."""
    return tensor_bytes + _GRAPH_BYTES_PER_OP * int(tf.get_default_graph().version) + 64 * 1024


def _check_room(queue: StageQueue, graph: SnapshotGraph, route: str, to_bucket: bool) -> None:
    size = graph.tensor_bytes + graph.other_bytes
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


def _save_interval(
    setting: float | str | None, loop: TrainingLoop, other_hooks: OtherHooks
) -> float | None:
    if setting != AUTO:
        return None if setting is None else float(setting)
    if (loop.save_seconds or math.inf) <= AUTO_SAVE_SECONDS:
        return None
    theirs = other_hooks.called_at_each_save()
    if not theirs:
        return AUTO_SAVE_SECONDS
    logger.warning(
        'save_every="auto" is off, since more saves would call %s more often. A lost machine costs '
        'all steps since the last regular save. If more calls do no harm, set save_every="10m".',
        ", ".join(theirs),
    )
    return None
