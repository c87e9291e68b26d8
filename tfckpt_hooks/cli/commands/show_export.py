"""`tfckpt show` and `export`."""

from __future__ import annotations

import itertools
from typing import Any

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, fields, table
from tfckpt_hooks.policy.units import count, format_size, some_of


@click.command(short_help="List a checkpoint's tensors.")
@options.run(deadline="20s")
@options.step_or_all
def show(run: Run, step: str | None, all: bool) -> Report:
    """List the tensors of DIR's latest checkpoint. It reads only the index."""
    found = run.tensors(step, all=all)
    lines, checkpoints = [], []
    for name, group in itertools.groupby(found, lambda tensor: tensor.checkpoint):
        tensors = list(group)
        rows = [[format_size(t.size), t.dtype, str(list(t.shape)), t.name] for t in tensors]
        weights, slots = (
            sum(t.size for t in tensors if t.is_slot == slot) for slot in (False, True)
        )
        lines += table([["size", "dtype", "shape", "name"], *rows])
        totals = f"{format_size(weights)} of weights, {format_size(slots)} of optimizer slots"
        lines.append(f"{name}: {count(len(tensors), 'tensor')}, {totals}.")
        listed = [fields(tensor, "name shape dtype size is_slot") for tensor in tensors]
        checkpoints.append(
            {"name": name, "weights_size": weights, "slots_size": slots, "tensors": listed}
        )
    return Report(True, lines, {"checkpoints": checkpoints})


@click.command(short_help="Write weights as a checkpoint, safetensors or a Hugging Face T5.")
@options.run(deadline="10m")
@click.argument("out")
@options.step_or_all
@click.option("--include", metavar="GLOB", multiple=True, help="Only tensors with such a name.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="No tensor with such a name.")
@click.option("--no-slots", is_flag=True, help="Leave out the optimizer's state.")
@click.option("--format", metavar="huggingface", help="Write a T5 as a folder for transformers.")
@click.option("--vocabulary", metavar="FILE", help="That T5's SentencePiece model, or `bytes`.")
@click.option(
    "--dtype", metavar="NAME", help="Cast weights to bfloat16, float16, float32 or float64."
)
def export(run: Run, out: str, no_slots: bool, **flags: Any) -> Report:
    """Write tensors of DIR's latest checkpoint to OUT: a folder, or a .safetensors file.

    OUT may be in a bucket. Only those tensors are downloaded. If it is interrupted, run it again.
    """
    result = run.export(out, **flags, slots=not no_slots, progress=progress.display())
    what = f"{count(len(result.tensors), 'tensor')} of {some_of(result.checkpoints)}"
    data = fields(result, "path checkpoints tensors size problems")
    lines = [f"{result.path} holds {what}: {format_size(result.size)}.", *result.problems]
    return Report(not result.problems, lines, data)
