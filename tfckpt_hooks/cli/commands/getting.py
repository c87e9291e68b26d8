"""`tfckpt pull`, `copy`, `show` and `export`."""

from __future__ import annotations

import itertools
from typing import Any

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.commands.changing import report_copied
from tfckpt_hooks.cli.output import Report, fields, table
from tfckpt_hooks.policy.units import count, format_size, some_of

_step = options.step("This checkpoint, in place of the latest.")
_all = click.option("--all", is_flag=True, help="Every checkpoint, in place of the latest.")


@click.command(short_help="Download a checkpoint to a folder that TensorFlow loads.")
@options.run(deadline="10m")
@click.argument("folder")
@_step
@_all
@options.stop_job
def pull(folder: str, step: str | None, all: bool, stop_job: bool, **where: Any) -> Report:
    """Download DIR's latest checkpoint to FOLDER. If it is interrupted, run it again."""
    with open_run(**where) as run:
        result = run.pull(folder, step, all=all, stop_job=stop_job, progress=progress.display())
    return report_copied(run.dir, open_run(folder).dir, result)


@click.command(short_help="Copy a checkpoint to another run, on the server.")
@options.run(deadline="10m")
@click.argument("dest")
@_step
@_all
@options.stop_job
def copy(dest: str, step: str | None, all: bool, stop_job: bool, **where: Any) -> Report:
    """Copy DIR's latest checkpoint to DEST. Beside a live job there it needs --stop-job."""
    with open_run(**where) as run:
        result = run.copy(dest, step, all=all, stop_job=stop_job, progress=progress.display())
    return report_copied(run.dir, open_run(dest).dir, result)


@click.command(short_help="List a checkpoint's tensors.")
@options.run(deadline="20s")
@_step
@_all
def show(step: str | None, all: bool, **where: Any) -> Report:
    """List the tensors of DIR's latest checkpoint. It reads only the index."""
    with open_run(**where) as run:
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
    return Report(True, lines, {"dir": run.dir, "checkpoints": checkpoints})


@click.command(short_help="Write some tensors as a checkpoint, or as safetensors.")
@options.run(deadline="10m")
@click.argument("out")
@_step
@_all
@click.option("--include", metavar="GLOB", multiple=True, help="Only tensors with such a name.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="No tensor with such a name.")
@click.option("--no-slots", is_flag=True, help="Leave out the optimizer's state.")
def export(
    out: str,
    step: str | None,
    all: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    no_slots: bool,
    **where: Any,
) -> Report:
    """Write tensors of DIR's latest checkpoint to OUT: a folder, or a .safetensors file.

    OUT may be in a bucket. Only those tensors are downloaded. If it is interrupted, run it again.
    """
    with open_run(**where) as run:
        result = run.export(
            out,
            step,
            all=all,
            include=include,
            exclude=exclude,
            slots=not no_slots,
            progress=progress.display(),
        )
    what = f"{count(len(result.tensors), 'tensor')} of {some_of(result.checkpoints)}"
    data = {"dir": run.dir, **fields(result, "path checkpoints tensors size")}
    return Report(True, [f"{result.path} holds {what}: {format_size(result.size)}."], data)
