"""Our upload alone against bare sockets, with the speed not capped."""

from __future__ import annotations

import contextlib
import os
import statistics
from pathlib import Path
from typing import Iterator

from benchmarks.harness import Bench, Row
from benchmarks.report import Table, Targets, ratio
from tfckpt_hooks import RateLimit
from tfckpt_hooks.formats import crc, names
from tfckpt_hooks.policy import pacing
from tfckpt_hooks.policy.units import GIB, MIB


@contextlib.contextmanager
def staged_file(bench: Bench, size: int) -> Iterator[tuple[Path, int]]:
    """A file that is on disk and in the page cache, and its CRC."""
    path, block, checksum = bench.scratch / names.data_suffix(0, 1), os.urandom(MIB), 0
    with path.open("wb") as file:
        for _ in range(size // MIB):
            file.write(block)
            checksum = crc.crc32c(block, checksum)
        os.fsync(file.fileno())
    yield path, checksum
    path.unlink()


def run(bench: Bench) -> Row:
    size, connections = bench.pick(GIB, 16 * MIB), RateLimit().max_concurrency
    part_size, repeats = pacing.part_size(size, connections), bench.options.repeats
    with bench.with_bucket_in_memory(2 * size), staged_file(bench, size) as (path, checksum):
        children = {
            "ours": ("publishing.upload", {"crc": checksum}),
            "sockets": ("limits.sockets", {}),
            "copying": ("limits.sockets", {"copying": True}),
        }
        runs: dict[str, list[Row]] = {name: [] for name in children}
        for repeat in range(repeats or bench.pick(15, 2)):
            for name in sorted(runs, reverse=repeat % 2 == 1):
                target, more = children[name]
                runs[name].append(bench.child(target, path=path, part_size=part_size, **more))
                bench.free()
    table = Table(
        f"{size // MIB} MiB in parts of {part_size // MIB} MiB over {connections} connections; "
        f"medians of {len(runs['ours'])} interleaved runs. Ours also checks and joins its parts. "
        "`sockets` use sendfile; `copying` are the same sockets fed from a buffer, as under TLS. "
        "Where the emulator's CPU time nears the wall time, it is the limit.",
        contender="",
        seconds="seconds",
        fastest="fastest",
        slowest="slowest",
        mb_per_second="MB/s",
        client_cpu="client CPU, s",
        emulator_cpu="emulator CPU, s",
        writes="uploads",
        requests="requests",
    )
    ours, raw, _ = (table.add({"contender": name, **_summary(runs[name], size)}) for name in runs)
    targets = Targets()
    targets.check(
        "speed, ours / sockets", ratio(raw.get("seconds"), ours.get("seconds")), ">=", 0.8
    )
    return {"rows": table.rows, "runs": runs, "targets": targets.rows}


def _summary(runs: list[Row], size: int) -> Row:
    for one in runs:
        if "error" in one:
            return one
    keys = "seconds", "client_cpu", "emulator_cpu", "writes", "requests"
    row = {key: statistics.median(one[key] for one in runs) for key in keys}
    seconds = [one["seconds"] for one in runs]
    speed = size / row["seconds"] / 1e6
    return {**row, "fastest": min(seconds), "slowest": max(seconds), "mb_per_second": speed}
