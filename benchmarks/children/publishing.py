"""Our upload and commit, without TensorFlow."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from benchmarks.children.limits import metered
from benchmarks.harness import MODEL_DIR, Row
from tfckpt_hooks import RateLimit, RetryPolicy
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.manifest import StagedFile
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import connect
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.testing import FaultPlan

_DT_UINT8 = 4
_ONLY = SegmentId(0)


def upload(emulator: Any, work: Path, path: Path, part_size: int, crc: int) -> Row:
    job = _open(work, RetryPolicy())
    save = job.stage.new_save("model.ckpt-1", 1, "ab", time.time(), part_size)
    save = save._replace(folder=path.parent)
    file = StagedFile(path.name, path.stat().st_size, crc)

    def send() -> None:
        job.uploader.start(save, file)
        job.uploader.finish(save, [file])

    return metered(emulator, send)


def resend(
    emulator: Any, work: Path, parts: int, part_size: int, retry: RetryPolicy, faults: FaultPlan
) -> Row:
    job, syncer = _open(work, retry), ThreadPool(Clock(), 1, "sync")
    save = job.stage.new_save("model.ckpt-1", 1, "ab", time.time(), part_size)
    pending = PendingCheckpoint(
        save, [_ONLY], job.stage.disk, lambda size: None, lambda save, file: None, syncer
    )
    data = os.urandom(parts * part_size)
    with pending.segment_path(_ONLY).open("wb") as file:
        shard = ShardWriter(file.write)
        shard.add_numbers(TensorSpec("w", _DT_UINT8, (len(data),), ""), [data])
    pending.add_segment(_ONLY, shard.index)
    staged = pending.complete(job.publisher.run_id, None)
    syncer.results([pending.begin_sealing(staged)])

    def publish() -> None:
        job.queue.add(staged)
        job.drain(retry.deadline)

    emulator.set_faults(faults)
    row = metered(emulator, publish)
    stored = emulator.read(f"{MODEL_DIR}/{save.prefix}.{pending.segment_path(_ONLY).name}")
    return {**row, "sent_over_stored": row["sent_bytes"] / staged.size, "intact": stored == data}


def _open(work: Path, retry: RetryPolicy) -> BackgroundPublisher:
    stage = Stage(work / "stage", Disk())
    connection = connect(parse_location(MODEL_DIR), retry, RateLimit(), None)
    queue = StageQueue(stage, connection)
    job = BackgroundPublisher(connection, stage, queue, connection.pool, retire_grace=0)
    job.look()
    job.recover(None)
    return job
