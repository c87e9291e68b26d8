"""Checks many checkpoints at once, and bears with a job that changes them meanwhile."""

from __future__ import annotations

import contextlib
import functools
from typing import Sequence

from tfckpt_hooks.errors import NotFound
from tfckpt_hooks.formats import meta, names
from tfckpt_hooks.operations.finite import FiniteScan
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.results import CheckpointVerdict, OnProgress, Verification
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.diagnosis import repair_command
from tfckpt_hooks.run.holds import holding
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.run.inventory import RunView, take_inventory
from tfckpt_hooks.run.reader import RunReader, reader_of
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ObjectInfo

_SHARDS_AT_ONCE = 16


def verify(
    connection: Connection, choice: str | None, deep: bool, finite: bool, progress: OnProgress
) -> Verification:
    reader = reader_of(connection, integrity.EVERY_TENSOR if deep else integrity.CHECKSUMS)
    view = take_inventory(reader, connection.location).require_run()
    chosen = view.remaining if choice is None else [view.require(choice)]
    scan, verdicts = FiniteScan(connection, view, progress), []
    with holding(connection, [one.prefix for one in chosen if deep or finite]):
        for one, verdict in examine_all(connection, reader, chosen, progress, deep):
            nonfinite = scan.nonfinite(one) if finite and verdict.whole else ()
            verdicts.append(describe_verdict(view, one, verdict, nonfinite))
        latest = view.latest()
        graphs = [one.files.get(names.META) for one in chosen if deep]
        torn = connection.pool.run_all(functools.partial(_if_torn, connection, i) for i in graphs)
    problems = [latest.problem] if choice is None and latest.problem else []
    if not verdicts:
        problems.append(f"{view.location} has no checkpoint of its own to check.")
    is_mendable = verdicts and (problems or any(one.problems for one in verdicts))
    whole = {one.name for one in verdicts if one.whole}
    remedy = view.remedy(latest, whole) if is_mendable else None
    diverged = {one.name for one in verdicts if one.nonfinite}
    if view.latest_prefix in diverged and (choice is not None or whole - diverged):
        remedy = f"{repair_command(str(view.location))} --last-finite"
    named = latest.elsewhere or view.latest_prefix if choice is None else None
    return Verification(tuple(verdicts), named, (*problems, *filter(None, torn)), remedy)


def _if_torn(connection: Connection, graph: ObjectInfo | None) -> str | None:
    """Says so if a `.meta` is cut short. The weights load without it, so they count as whole."""
    with contextlib.suppress(NotFound):
        if graph and not graph.gzipped:
            read = functools.partial(connection.store.read, graph)
            if meta.is_cut_short(read, graph.size):
                return f"{graph.name} is cut short. Copy another step's over it, or delete it."
    return None


def describe_verdict(
    view: RunView, one: Checkpoint, verdict: Verdict, nonfinite: tuple[str, ...] = ()
) -> CheckpointVerdict:
    found = tuple(verdict.problems), verdict.unknown, nonfinite
    return CheckpointVerdict(one.number, one.prefix, view.label(one), one.size, *found)


def examine_all(
    connection: Connection,
    reader: RunReader,
    checkpoints: Sequence[Checkpoint],
    on_progress: OnProgress,
    deep: bool = False,
    latest: str | None = None,
) -> list[tuple[Checkpoint, Verdict]]:
    """Judges checkpoints in parallel, and leaves out any that is deleted meanwhile."""
    clock, location = connection.clock, connection.location
    reads_all = deep or not location.bucket  # A folder keeps no checksums.
    # Apart from the connection's, since the checkpoints' tasks wait for these.
    shard_pool = ThreadPool(clock, _SHARDS_AT_ONCE if reads_all else 0, "shard")

    def examine(one: Checkpoint) -> tuple[Checkpoint, Verdict] | None:
        while one.files:
            try:
                # Only the latest's global step is of use, and each costs a request.
                bytes_read = progress if reads_all else None
                verdict = reader.examine(one, one.prefix == latest, shard_pool, bytes_read)
                progress.advance(0 if reads_all else 1)
                return one, verdict
            except NotFound:
                files = reader.files_of(one.prefix)
                if files == one.files:
                    raise
                one = one._replace(files=files)
        return None

    if reads_all:
        showing = reporting(clock, on_progress, "Reading", sum(one.size for one in checkpoints))
    else:
        showing = reporting(clock, on_progress, "Checking", len(checkpoints), "checkpoint")
    with showing as progress:
        tasks = (functools.partial(examine, one) for one in checkpoints)
        return list(filter(None, connection.pool.run_all(tasks)))
