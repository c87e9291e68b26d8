"""Builds a job: `build` what needs no graph, and `install` the rest once there is one."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Callable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import CheckpointEvent, logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.heartbeat import HeartbeatWriter
from tfckpt_hooks.publish.journal import JournalWriter
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.publish.save_requests import SaveRequests
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.own_process import process_of
from tfckpt_hooks.runtime.threads import ThreadPool, in_background, repeating
from tfckpt_hooks.stage.open_shards import StagedShards
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage, stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, folder_within
from tfckpt_hooks.training.callbacks import Callbacks
from tfckpt_hooks.training.ctrl_c import CtrlC
from tfckpt_hooks.training.hook import CheckpointHook
from tfckpt_hooks.training.other_hooks import OtherHooks
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches import summaries, tpu
from tfckpt_hooks.training.patches.loop import TrainingLoop, adding_our_ops
from tfckpt_hooks.training.patches.masters import Masters
from tfckpt_hooks.training.patches.other_savers import InputHook
from tfckpt_hooks.training.patches.restore_ops import restoring_through
from tfckpt_hooks.training.restoring.parallel import ParallelRestore
from tfckpt_hooks.training.routes.choice import build_route, check_room, choose_route, is_remote
from tfckpt_hooks.training.sessions import Sessions
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.training.sigterm import SigtermHandler
from tfckpt_hooks.training.snapshot import plan
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.spares import Spares
from tfckpt_hooks.training.summaries.event_files import EventFiles
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries
from tfckpt_hooks.training.summaries.status import StatusSummaries
from tfckpt_hooks.training.takeover import Takeover
from tfckpt_hooks.training.tpu_loops import TpuLoops

_TICK = 0.5
_GRAPH_BYTES_PER_OP = 1024


def build(
    location: Location,
    settings: Settings,
    wait_for_commit: Callable[[], bool],
    report_losses: Callable[[], None],
) -> JobParts:
    """Builds the parts that a job has from its start. They send nothing yet."""
    stage = Stage(stage_folder(settings.staging_dir, location), Disk())
    connection = settings.connect(location, low_priority=True)
    clock, events = connection.clock, connection.events
    callbacks = Callbacks(clock, settings.on_event)
    events.subscribe(CheckpointEvent, callbacks.deliver)

    queue = StageQueue(stage, connection, settings.max_staged_bytes, settings.when_full)
    deleters = ThreadPool(clock, settings.rate.max_concurrency, "delete", low_priority=True)
    background = BackgroundPublisher(connection, stage, queue, deleters, settings.retire_grace)
    publisher, shards = background.publisher, StagedShards()
    progress = JobProgress(new_id(connection.rng), background, events)
    journal = JournalWriter(connection, progress, process_of(os.getpid()))
    heartbeat = HeartbeatWriter(connection, stage, queue, publisher, progress)
    events.tell_of_retries(heartbeat.describe_stakes)
    requests = SaveRequests(connection.single_attempts, clock, lambda: publisher.committed_step)
    grace, rules = settings.shutdown_grace, settings.retention
    return JobParts(
        settings=settings,
        connection=connection,
        background=background,
        progress=progress,
        takeover=Takeover(clock, background, heartbeat, journal, requests, shards, rules),
        requests=requests,
        sigterm=SigtermHandler(grace, clock, report_losses, os._exit, progress.describe_risk),
        restorer=ParallelRestore(connection, settings.rate, shards),
        staged_shards=shards,
        journal=journal,
        callbacks=callbacks,
        wait_for_commit=wait_for_commit,
    )


class Installed(NamedTuple):
    """The parts of a job that come with its graph."""

    hook: CheckpointHook
    sessions: Sessions
    saver: SnapshotSaver
    status_summaries: StatusSummaries
    other_hooks: OtherHooks


@contextlib.contextmanager
def install(job: JobParts, loop: TrainingLoop) -> Iterator[Installed]:
    """Builds the parts and enters the patches. Their order matters, as some wrap others."""
    settings, connection, background = job.settings, job.connection, job.background
    location, clock = connection.location, connection.clock
    stage, queue = background.stage, background.queue
    health, sender = background.health, background.sender
    stock_saver = loop.build_saver()
    with loop.patches as undo:
        other_hooks = OtherHooks(job, loop)
        undo.enter_context(other_hooks.in_step())
        event_files = undo.enter_context(contextlib.closing(EventFiles(connection, sender)))
        summaries.stage_side_files(loop, location, event_files, sender)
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
            graph = SnapshotGraph(placer, saved, route_name, masters, inputs, meta_graph, settings)
            route = build_route(route_name, graph, rate, connection, background)
            switchboard = graph.board if graph.is_cheap_to_call else Switchboard()
            host_summaries = HostSummaries(event_files, switchboard, loop.hooks, clock)
        check_room(queue, graph, route_name, to_bucket)
        job.takeover.follow_the_saver(stock_saver.saver_def, tuple(h.basename for h in inputs))
        sender.send()
        logger.info(
            'The staged checkpoint writer is active for %s: %s by route "%s" (%s), stage %s.',
            *(location, format_size(graph.tensor_bytes), route_name, reason, stage.folder),
        )

        saver = SnapshotSaver(graph, route, background, connection, job.progress)
        status = StatusSummaries(job.progress, connection, event_writer)
        setter, tpu_loops = tpu.LoopSetter.among(loop.hooks), None
        if setter:
            tpu_loops = TpuLoops(job, loop, setter)
            tpu_loops.install()
        if to_bucket:
            read = functools.partial(connection.single_attempts.stat, names.OWNER)
            in_background(clock, "outage", lambda: connection.health.watch_reads(read))
        is_on = graph.copies and not other_hooks.prepare_for_saves()
        spares = Spares(job, loop, graph, saver, is_on, tpu_loops)
        sessions = Sessions(job, loop, graph, saver, spares, host_summaries, tpu_loops)

        loop.drop_graph_files()
        # One of the other hooks initialises the iterators.
        first_save = loop.put_off_the_first_save() if inputs else None
        ctrl_c = CtrlC(job.progress, sessions.is_on_tpu)
        hook = CheckpointHook(
            job,
            loop,
            graph,
            saver,
            spares,
            sessions,
            host_summaries,
            other_hooks,
            ctrl_c,
            first_save,
        )
        undo.enter_context(ctrl_c.deferred())
        tpu.keep_our_sigint_handler(loop.hooks, loop.override)
        tpu.put_off_exit_at_preemption(loop.hooks, loop.override, job.sigterm.send)
        loop.replace_save(stock_saver, hook.save_if_ours)
        for input_hook in inputs:
            input_hook.silence(loop)
        tpu.intercept_feed_errors(loop.hooks, sessions.handle_feed_error)
        tpu.watch_their_waits(
            loop.hooks, loop.override, sessions.watched, sessions.wait_for_every_host
        )
        undo.enter_context(restoring_through(loop.creator, job.restorer.prepare))
        loop.wrap_restore(sessions.restore)
        loop.put_our_listener_first()
        loop.gate_evaluation(hook.evaluate)
        loop.save_at_graceful_shutdown(hook.save_and_stage)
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
