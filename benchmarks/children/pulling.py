"""One checkpoint from the bucket to a folder."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage import transfer_manager

from benchmarks.children import probes
from benchmarks.harness import BUCKET, FOLDER, MODEL_DIR, Row
from tfckpt_hooks import RateLimit, open_run
from tfckpt_hooks.policy.units import MIB


def ours(emulator: Any, work: Path) -> Row:
    started = time.monotonic()
    with open_run(MODEL_DIR) as run:
        run.pull(work / "pulled")
    return _row(started)


def export(emulator: Any, work: Path, dtype: str | None = None) -> Row:
    started = time.monotonic()
    with open_run(MODEL_DIR) as run:
        run.export(work / "exported", format="huggingface", dtype=dtype)
    return _row(started)


def transfer(emulator: Any, work: Path, chunk_mib: int) -> Row:
    started, connections = time.monotonic(), RateLimit().max_concurrency
    client = storage.Client(project="bench", credentials=AnonymousCredentials())
    client._http.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=connections))
    for blob in client.list_blobs(BUCKET, prefix=f"{FOLDER}/model"):
        path = work / blob.name.rpartition("/")[2]
        transfer_manager.download_chunks_concurrently(
            blob,
            str(path),
            chunk_mib * MIB,
            worker_type=transfer_manager.THREAD,
            max_workers=connections,
        )
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return _row(started)


def _row(started: float) -> Row:
    peak = probes.peak_memory() / MIB
    return {"seconds": time.monotonic() - started, "peak_mib": peak}
