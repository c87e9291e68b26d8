"""The do-it-yourself contender: a local save, then transfer_manager in the background."""

from __future__ import annotations

import math
import threading
from pathlib import Path

import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage import transfer_manager
from google.cloud.storage.retry import DEFAULT_RETRY

from benchmarks.children.contenders import Stock
from benchmarks.harness import BUCKET, FOLDER
from benchmarks.job import Job
from tfckpt_hooks import RateLimit

_CONNECTIONS = RateLimit().max_concurrency
_SMALLEST_CHUNK = 5 << 20  # Cloud Storage refuses less.


class Transfer(Stock):
    warms_up = True
    _listed = ""

    def __init__(self, job: Job, work: Path) -> None:
        self.save_dir = str(work / "local")
        self._chunks = _CONNECTIONS * job.chunks_per_connection
        client = storage.Client(project="bench", credentials=AnonymousCredentials())
        # The default pool keeps only ten connections.
        client._http.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
        self._bucket = client.bucket(BUCKET)
        self._thread = threading.Thread()
        super().__init__(job, work)

    def after_pause(self) -> None:
        self.spans["staging"] = self.spans["paused"]
        self._thread = threading.Thread(target=self._upload, args=[f"model.ckpt-{self.step}"])
        self._thread.start()

    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def _upload(self, prefix: str) -> None:
        *small, data = sorted(Path(self.save_dir).glob(f"{prefix}.*"), key=_size)
        transfer_manager.upload_chunks_concurrently(
            str(data),
            self._blob(data.name),
            chunk_size=max(math.ceil(_size(data) / self._chunks), _SMALLEST_CHUNK),
            worker_type=transfer_manager.THREAD,
            max_workers=_CONNECTIONS,
        )
        transfer_manager.upload_many(
            [(str(file), self._blob(file.name)) for file in small],
            upload_kwargs={"retry": DEFAULT_RETRY},
            raise_exception=True,
            worker_type=transfer_manager.THREAD,
        )
        self._listed += f'all_model_checkpoint_paths: "{prefix}"\n'
        state = f'model_checkpoint_path: "{prefix}"\n{self._listed}'
        self._blob("checkpoint").upload_from_string(state, retry=DEFAULT_RETRY)
        for file in (*small, data):
            file.unlink()

    def _blob(self, name: str) -> storage.Blob:
        return self._bucket.blob(f"{FOLDER}/{name}")


def _size(path: Path) -> int:
    return path.stat().st_size
