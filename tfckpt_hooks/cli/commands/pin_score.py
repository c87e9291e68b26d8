"""`tfckpt pin`, `unpin` and `score`."""

from __future__ import annotations

from typing import Any

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.output import Report, fields, score_data, score_text
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.results import PinResult


@click.command(short_help="Keep a checkpoint from being deleted.")
@options.run(deadline="20s")
@click.argument("step")
def pin(run: Run, step: str) -> Report:
    """Keep STEP, a number or a name, from retention, also that of a job which is running now."""
    result = run.pin(step)
    return _report_pin(result, "is pinned" if result.changed else "was pinned already")


@click.command(short_help="Let retention delete a checkpoint again.")
@options.run(deadline="20s")
@click.argument("step")
def unpin(run: Run, step: str) -> Report:
    """Remove the pin of STEP, so that a job's retention may delete it."""
    result = run.unpin(step)
    return _report_pin(result, "is no longer pinned" if result.changed else "was not pinned")


@click.command(short_help="Record a checkpoint's scores.")
@options.run(deadline="2m")
@click.argument("step")
@click.argument("scores", metavar="NAME=VALUE...", nargs=-1, required=True)
def score(run: Run, step: str, scores: tuple[str, ...]) -> Report:
    """Record scores of STEP, a number or a name, for retention by keep_best."""
    given: dict[str, Any] = {}
    for text in scores:
        name, _, value = text.rpartition("=")
        given[name] = value
        if not name:
            raise SettingError(f"Give each score as NAME=VALUE, such as loss=1.5, not {text!r}.")
    known = run.score(step, given)
    return Report(True, [f"{step}: {score_text(known)}"], {"scores": score_data(known)})


def _report_pin(result: PinResult, verdict: str) -> Report:
    label = f"Step {result.step}" if result.label == f"step {result.step}" else result.label
    return Report(True, [f"{label} {verdict}."], fields(result, "step pinned changed"))
