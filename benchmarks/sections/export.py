"""`tfckpt export --format huggingface` beside `tfckpt pull` of the same weights."""

from __future__ import annotations

import math
import os
import shutil
import statistics

from benchmarks.harness import MODEL_DIR, Bench, Row
from benchmarks.report import Table, Targets, ratio
from benchmarks.sections.compare import SPEED
from tfckpt_hooks.formats import bundle, names, t5
from tfckpt_hooks.formats.gin_config import Bindings
from tfckpt_hooks.formats.index import merge_indexes, serialize_index
from tfckpt_hooks.policy.units import GIB, MIB
from tfckpt_hooks.testing import FaultPlan

_DT_BFLOAT16, _SHARDS = 14, 8
_GIN = """
Unitransformer.d_model = {width}
Unitransformer.shared_embedding_and_softmax_weights = True
DenseReluDense.hidden_size = {hidden}
SelfAttention.key_value_size = 64
SelfAttention.num_heads = {heads}
SelfAttention.relative_attention_num_buckets = 32
make_layer_stack.num_layers = {layers}
"""
# T5-large's matrices, with the embedding's rows and the layers. Few rows tighten the memory bound.
_MODELS = {"T5": (32128, 2), "T5, ten times": (32128, 31), "384 rows": (384, 18)}
_CONTENDERS = {
    "pull": ("pulling.ours", {}),
    "export": ("pulling.export", {}),
    "export as float32": ("pulling.export", {"dtype": "float32"}),
}


def run(bench: Bench) -> Row:
    measured = {}
    with bench.with_bucket_in_memory(bench.pick(3 * GIB, 64 * MIB)):
        for model, shape in _MODELS.items():
            measured[model] = _measure(bench, *shape)
            bench.free()
    table = Table(
        f"Weights in bfloat16, over 16 connections of {SPEED / 1e6:g} MB/s, checked and synced.",
        model="",
        contender="",
        mib="MiB",
        largest_mib="largest tensor, MiB",
        seconds="seconds",
        peak_mib="peak memory, MiB",
    )
    for model, rows in measured.items():
        for contender, row in rows.items():
            table.add({"model": model, "contender": contender, **row})
    targets = Targets()
    for model, rows in measured.items():
        pull, export, cast = rows.values()
        targets.check(
            f"{model}: export / pull", ratio(export["seconds"], pull["seconds"]), "<=", 1.5
        )
        peak = max(export["peak_mib"], cast["peak_mib"])
        targets.check(f"{model}: memory, MiB", peak, "<", round(2 * export["largest_mib"] + 256))
    once, tenfold = (measured[model]["export"]["peak_mib"] for model in ("T5", "T5, ten times"))
    targets.check("memory at ten times the size / at one", ratio(tenfold, once), "<=", 1.2)
    return {"rows": table.rows, "targets": targets.rows}


def _measure(bench: Bench, rows: int, layers: int) -> dict[str, Row]:
    sizes = _store_checkpoint(bench, rows, layers)
    runs: dict[str, list[Row]] = {name: [] for name in _CONTENDERS}
    repeats = bench.options.repeats or bench.pick(3, 1)
    for name in [*["pull", "export"] * repeats, "export as float32"]:
        target, arguments = _CONTENDERS[name]
        bench.emulator.set_faults(FaultPlan(bytes_per_second=SPEED))
        runs[name].append(bench.child(target, **arguments))
        shutil.rmtree(bench.work)
    return {
        name: {
            "mib": sum(sizes) / MIB,
            "largest_mib": max(sizes) / MIB,
            "seconds": statistics.median(row["seconds"] for row in found),
            "peak_mib": max(row["peak_mib"] for row in found),
        }
        for name, found in runs.items()
    }


def _store_checkpoint(bench: Bench, rows: int, layers: int) -> list[int]:
    """Returns the size of each tensor."""
    width = bench.pick(1024, 64)
    gin = _GIN.format(width=width, hidden=4 * width, heads=width // 64, layers=layers).encode()
    bench.emulator.write(f"{MODEL_DIR}/operative_config.gin", gin)
    weights = list(t5.weights_of(t5.config_of(Bindings(gin), rows)))
    sizes = [2 * math.prod(weight.shape) for weight in weights]
    noise, prefix, indexes = os.urandom(max(sizes)), f"{MODEL_DIR}/model.ckpt-1", []
    for shard in range(_SHARDS):
        pieces: list[bytes] = []
        writer = bundle.ShardWriter(pieces.append)
        for weight, size in list(zip(weights, sizes))[shard::_SHARDS]:
            spec = bundle.TensorSpec(weight.spellings[0], _DT_BFLOAT16, weight.shape)
            writer.add_numbers(spec, [noise[:size]])
        bench.emulator.write(f"{prefix}.{names.data_suffix(shard, _SHARDS)}", b"".join(pieces))
        indexes.append(writer.index)
    bench.emulator.write(f"{prefix}.{names.INDEX}", serialize_index(merge_indexes(indexes)))
    return sizes
