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
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.settings import WriterSettings
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.testing import FaultPlan

_DT_UINT8 = 4


def upload(emulator: Any, work: Path, path: Path, part_size: int, crc: int) -> Row:
    publisher = _open(work, RetryPolicy()).publisher
    save = publisher.new_save("model.ckpt-1", 1, time.time(), part_size)
    save = save._replace(folder=path.parent)
    file = StagedFile(path.name, path.stat().st_size, crc)

    def send() -> None:
        publisher.uploader.start(save, file)
        publisher.uploader.finish(save, [file])

    return metered(emulator, send)


def resend(
    emulator: Any, work: Path, parts: int, part_size: int, retry: RetryPolicy, faults: FaultPlan
) -> Row:
    writer = _open(work, retry)
    save = writer.publisher.new_save("model.ckpt-1", 1, time.time(), part_size)
    draft = PendingCheckpoint(
        save, 1, writer.stage.disk, lambda size: None, lambda save, file: None
    )
    data = os.urandom(parts * part_size)
    with draft.shard_path(0).open("wb") as file:
        shard = ShardWriter(file.write)
        shard.add_numbers(TensorSpec("w", _DT_UINT8, (len(data),), ""), [data])
    draft.add_shard(0, shard.index)
    staged = draft.seal(writer.publisher.run.ownership.run_id, None)

    def publish() -> None:
        writer.backlog.add(staged)
        writer.drain(retry.deadline)

    emulator.set_faults(faults)
    row = metered(emulator, publish)
    stored = emulator.read(f"{MODEL_DIR}/{save.prefix}.{draft.shard_path(0).name}")
    return {**row, "sent_over_stored": row["sent_bytes"] / staged.size, "intact": stored == data}


def _open(work: Path, retry: RetryPolicy) -> BackgroundPublisher:
    writer = BackgroundPublisher(
        parse_location(MODEL_DIR), WriterSettings(work / "stage", retry, RateLimit())
    )
    writer.recover(None)
    return writer
