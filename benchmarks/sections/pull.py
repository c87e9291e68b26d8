"""`tfckpt pull` beside transfer_manager's chunked download."""

from __future__ import annotations

import os
import shutil
import statistics

from benchmarks.harness import MODEL_DIR, Bench, Row
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import FaultPlan

_DT_UINT8 = 4
_CONTENDERS = {
    "ours": ("pulling.ours", {}),
    "transfer, 8 MiB": ("pulling.transfer", {"chunk_mib": 8}),
    "transfer, 32 MiB": ("pulling.transfer", {"chunk_mib": 32}),
}


def run(bench: Bench) -> Row:
    size, runs = bench.pick(GIB, 16 * MIB), {name: [] for name in _CONTENDERS}
    with bench.with_bucket_in_memory(2 * size):
        _store_checkpoint(bench, size)
        for _ in range(bench.options.repeats or bench.pick(5, 1)):
            for name, (target, arguments) in _CONTENDERS.items():
                bench.emulator.set_faults(FaultPlan(bytes_per_second=SPEED))
                runs[name].append(bench.child(target, **arguments))
                shutil.rmtree(bench.work)
    table = Table(
        f"{size // MIB} MiB over 16 connections of {SPEED / 1e6:g} MB/s, checked and synced.",
        contender="",
        seconds="seconds",
        fastest="fastest",
        slowest="slowest",
        peak_mib="peak memory, MiB",
    )
    for name, rows in runs.items():
        seconds, peak = [row["seconds"] for row in rows], max(row["peak_mib"] for row in rows)
        spread = {"fastest": min(seconds), "slowest": max(seconds), "peak_mib": peak}
        table.add({"contender": name, "seconds": statistics.median(seconds), **spread})
    ours, *others = (row["seconds"] for row in table.rows)
    targets = Targets()
    targets.check("speed, ours / transfer", ratio(min(others), ours), ">=", 1)
    return {"rows": table.rows, "targets": targets.rows}


def _store_checkpoint(bench: Bench, size: int) -> None:
    pieces: list[bytes] = []
    writer = bundle.ShardWriter(pieces.append)
    writer.add_numbers(
        bundle.TensorSpec("w", _DT_UINT8, (size,)), [os.urandom(MIB)] * (size // MIB)
    )
    prefix = f"{MODEL_DIR}/model.ckpt-1"
    bench.emulator.write(f"{prefix}.{names.data_suffix(0, 1)}", b"".join(pieces))
    bench.emulator.write(f"{prefix}.{names.INDEX}", serialize_index(writer.index))
