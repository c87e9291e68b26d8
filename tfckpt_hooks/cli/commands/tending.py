"""`tfckpt status`, `save`, `score` and `prune`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, fields, note, score_data, score_text, table
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.results import CheckpointInfo, PrunePlan, RunStatus
from tfckpt_hooks.policy.units import count, format_seconds, format_size, some_of

_STATUS = (
    "state host step heartbeat_age committed_step committed_age steps_at_risk pending_steps "
    "is_lower_bound last_error=error unreachable problems"
)


@click.command(short_help="Show whether the run's job is alive, and how far it is.")
@options.run(deadline="20s")
@options.duration("--max-age", None, "Exit with 1 if the newest checkpoint or heartbeat is older.")
@options.staging_dir
def status(max_age: float | None, **where: Any) -> Report:
    """Show how the job that saves to DIR is doing. It exits with 1 if that failed or is silent."""
    with open_run(**where) as run:
        found = run.status(max_age=max_age)
    if found.unreachable:
        note(f"warning: {found.unreachable}. This is what the stage on this machine knows.")
    return Report(found.ok, _status_lines(found), {"dir": run.dir, **fields(found, _STATUS)})


@click.command(short_help="Have the running job save now.")
@options.run(deadline="2m")
@click.option("--wait", is_flag=True, help="Return only once the checkpoint is committed.")
@options.staging_dir
def save(wait: bool, **where: Any) -> Report:
    """Have the job that saves to DIR save at its next step. Its regular saves do not shift."""
    with open_run(**where) as run:
        step = run.request_save(wait=wait)
    line = (
        f"Step {step} is committed."
        if wait
        else "The job will save within a few seconds, once its step ends."
    )
    return Report(True, [line], {"dir": run.dir, "committed_step": step})


@click.command(short_help="Record a checkpoint's scores.")
@options.run(deadline="2m")
@click.argument("step")
@click.argument("scores", metavar="NAME=VALUE...", nargs=-1, required=True)
def score(step: str, scores: tuple[str, ...], **where: Any) -> Report:
    """Record scores of STEP, a number or a name, for retention by keep_best."""
    given: dict[str, Any] = {}
    for text in scores:
        name, _, value = text.rpartition("=")
        given[name] = value
        if not name:
            raise SettingError(f"Give each score as NAME=VALUE, such as loss=1.5, not {text!r}.")
    with open_run(**where) as run:
        known = run.score(step, given)
    return Report(
        True, [f"{step}: {score_text(known)}"], {"dir": run.dir, "scores": score_data(known)}
    )


@click.command(short_help="Delete the checkpoints that no rule keeps.")
@options.run(deadline="2m")
@click.option("--keep-last", type=int, metavar="N", help="Keep the newest N.")
@click.option("--keep-every-steps", type=int, metavar="N", help="Keep the first in every N steps.")
@click.option("--keep-best", type=int, metavar="N", help="Keep the N with the best --metric.")
@click.option("--metric", metavar="NAME", help="The score that --keep-best goes by.")
@click.option("--mode", metavar="min|max", help="Which way --metric is better.")
@options.yes
@options.staging_dir
def prune(yes: bool, **given: Any) -> Report:
    """Delete the checkpoints of DIR that no rule keeps. A rule not given is the last job's.

    The latest, pinned ones and those in use stay. Beside a running job it refuses.
    """
    rules = ["keep_last", "keep_every_steps", "keep_best", "metric", "mode"]
    with open_run(**{key: given[key] for key in given.keys() - rules}) as run:
        plan = run.plan_prune(**{key: given[key] for key in rules})
        if yes:
            plan = plan.apply(progress=progress.display())
    if plan.obstacle:
        note(f"warning: {plan.obstacle}")
    fates = {one.name: f"keep: {', '.join(one.kept_for) or 'no rule applies'}" for one in plan.kept}
    every = sorted([*plan.kept, *plan.doomed], key=lambda one: (one.step or 0, one.name))
    gone = "deleted" if yes else "delete"
    metric = plan.rules.metric if plan.rules.keep_best else None
    rows = [[one.label, format_size(one.size), fates.get(one.name, gone)] for one in every]
    for one, row in zip(every, rows) if metric else ():
        row.insert(
            2, score_text({n: v for n, v in one.scores.items() if n == metric}) or "no score"
        )

    def described(one: CheckpointInfo, keys: str) -> dict[str, Any]:
        return {**fields(one, f"step prefix=name {keys}"), "scores": score_data(one.scores)}

    amount = f"{format_size(plan.size)} in {count(len(plan.doomed), 'checkpoint')}"
    outcome = f"Freed {amount}." if yes else f"Nothing was changed. Add --yes to free {amount}."
    data = {
        "dir": run.dir,
        "doomed": [described(one, "size") for one in plan.doomed],
        "kept": [described(one, "kept_for") for one in plan.kept],
        "rules": {"keep_last": plan.keep_last, **dataclasses.asdict(plan.rules)},
        **fields(plan, "applied size obstacle"),
    }
    outcome = outcome if plan.doomed else "Nothing to delete."
    return Report(True, [_describe_rules(plan), *table(rows), outcome], data)


def _describe_rules(plan: PrunePlan) -> str:
    rules, kept = plan.rules, [f"the newest {plan.keep_last}"]
    if rules.keep_every_steps:
        kept.append(f"the first in every {count(rules.keep_every_steps, 'step')}")
    if rules.keep_best:
        way = "lowest" if rules.mode == "min" else "highest"
        kept.append(f"the {rules.keep_best} with the {way} {rules.metric}")
    return f"The rules keep {', and '.join(kept)}."


def _status_lines(found: RunStatus) -> list[str]:
    def ago(seconds: float | None) -> str:
        return "" if seconds is None else f", {format_seconds(round(seconds))} ago"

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
