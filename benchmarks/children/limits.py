"""What no contender can beat: a copy in memory, and bare sockets."""

from __future__ import annotations

import http.client
import os
import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness import BUCKET, Row
from tfckpt_hooks import RateLimit
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.testing import FaultPlan


def memcpy(emulator: Any, work: Path, size: int, variables: int) -> Row:
    sources, copies = np.ones((2, variables, size // variables), np.uint8)
    seconds = []
    for _ in range(7):
        started = time.monotonic()
        for copy, source in zip(copies, sources):
            np.copyto(copy, source)
        seconds.append(time.monotonic() - started)
    return {"pause": statistics.median(seconds)}


def sockets(
    emulator: Any,
    work: Path,
    path: Path,
    part_size: int,
    faults: FaultPlan | None = None,
    copying: bool = False,
) -> Row:
    """No checksum, retry or commit. The kernel moves the bytes, unless `copying` as TLS must."""
    size, connections = path.stat().st_size, RateLimit().max_concurrency
    address = urlsplit(os.environ["STORAGE_EMULATOR_HOST"]).netloc
    starts: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for start in [*range(0, size, part_size), *[None] * connections]:
        starts.put(start)

    def send(_: int) -> None:
        connection = http.client.HTTPConnection(address)
        buffer = memoryview(bytearray(MIB if copying else 0))
        with path.open("rb") as file:
            for start in iter(starts.get, None):
                length = min(part_size, size - start)
                url = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name=raw{start}"
                connection.request("POST", url, headers={"Content-Length": str(length)})
                if copying:  # Not by `Body.of_file`, whose cost this is there to judge.
                    file.seek(start)
                    for left in range(length, 0, -MIB):
                        connection.sock.sendall(buffer[: file.readinto(buffer[:left])])
                else:
                    connection.sock.sendfile(file, start, length)
                reply = connection.getresponse()
                body = reply.read()
                if reply.status != 200:
                    raise OSError(f"{reply.status}: {body!r}")

    emulator.set_faults(faults)
    with ThreadPoolExecutor(connections) as pool:
        return metered(emulator, lambda: list(pool.map(send, range(connections))))


def metered(emulator: Any, action: Callable[[], object]) -> Row:
    emulator.requests(True)
    server, client, started = emulator.cpu_seconds(), time.process_time(), time.monotonic()
    action()
    row = {
        "seconds": time.monotonic() - started,
        "client_cpu": time.process_time() - client,
        "emulator_cpu": emulator.cpu_seconds() - server,
    }
    requests = emulator.requests()
    return {
        **row,
        "requests": len(requests),
        "writes": sum(request.operation == "write" for request in requests),
        "refused": sum(request.status == 503 for request in requests),
        "sent_bytes": sum(request.bytes_in for request in requests),
    }
