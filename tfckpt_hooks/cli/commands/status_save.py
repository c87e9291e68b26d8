"""`tfckpt status` and `save`."""

from __future__ import annotations

from typing import Any

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.output import Report, age, fields, note
from tfckpt_hooks.operations.results import (
    RunStatus,
)
from tfckpt_hooks.policy.units import some_of

_STATUS = (
    "state host step heartbeat_age committed_step committed_age steps_at_risk pending_steps "
    "is_lower_bound last_error=error unreachable problems"
)


@click.command(short_help="Show whether the run's job is alive, and how far it is.")
@options.run(deadline="20s")
@options.duration("--max-age", None, "Exit with 1 if the newest checkpoint or heartbeat is older.")
@click.option("--expect-running", is_flag=True, help="Exit with 1 unless running or finished.")
@click.option(
    "--max-steps-at-risk",
    type=click.IntRange(0),
    metavar="N",
    help="Exit with 1 if more steps are not committed.",
)
@options.duration("--hang-timeout", None, "A step has stalled after this. Default: learnt.")
@options.staging_dir
def status(run: Run, **alerts: Any) -> Report:
    """Show how the job that saves to DIR is doing.

    It exits with 1 if the job has failed, has stalled or is silent, and never for a finished run.
    """
    found = run.status(**alerts)
    if found.unreachable:
        note(f"warning: {found.unreachable}. This is what the stage on this machine knows.")
    return Report(found.ok, _status_lines(found), fields(found, _STATUS))


@click.command(short_help="Have the running job save now.")
@options.run(deadline="2m")
@click.option("--wait", is_flag=True, help="Return only once the checkpoint is committed.")
@options.staging_dir
def save(run: Run, wait: bool) -> Report:
    """Have the job that saves to DIR save at its next step. Its regular saves do not shift."""
    step = run.request_save(wait=wait)
    promise = "The job will save within a few seconds, once its step ends."
    return Report(
        True, [f"Step {step} is committed." if wait else promise], {"committed_step": step}
    )


def _status_lines(found: RunStatus) -> list[str]:
    def ago(seconds: float | None) -> str:
        return "" if seconds is None else f", {age(seconds)} ago"

    committed = "none" if found.committed_step is None else f"step {found.committed_step}"
    at_least = "at least " if found.is_lower_bound else ""
    at_risk = f"{at_least}{found.steps_at_risk}"
    rows = {
        "State": found.state,
        "Last heard": found.host and f"from {found.host}{ago(found.heartbeat_age)}",
        "Step": None if found.step is None else f"{at_least}{found.step}",
        "Committed": committed + ago(found.committed_age),
        "Steps at risk": found.host and ("unknown" if at_risk == "at least 0" else at_risk),
        "Queue": found.host and (some_of(found.pending_steps) or "empty"),
        "Last error": found.error,
    }
    lines = [f"{name + ':':<15}{value}" for name, value in rows.items() if value is not None]
    return [*lines, *found.problems]
