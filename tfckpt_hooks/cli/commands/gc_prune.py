"""`tfckpt gc` and `prune`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options, progress
from tfckpt_hooks.cli.output import Report, age, fields, note, score_data, score_text, table
from tfckpt_hooks.operations.results import CheckpointInfo, PrunePlan
from tfckpt_hooks.policy.units import count, format_size


@click.command(short_help="Delete abandoned parts and _temp folders.")
@options.run(deadline="2m")
@options.duration("--older-than", "24h", "Keep what was touched within this time.", zero=True)
@options.yes
@options.staging_dir
def gc(run: Run, older_than: float, yes: bool) -> Report:
    """Delete what dead saves left in DIR: uploaded parts, and TensorFlow's _temp folders.

    It keeps checkpoints, set-aside files, pins, and parts that a stage on this machine needs.
    """
    plan = run.plan_gc(older_than=older_than)
    if yes:
        plan = plan.apply(progress=progress.display())
    rows = [[format_size(one.size), age(one.age), one.name] for one in plan.garbage]
    lines = table([["size", "age", "name"], *rows]) if rows else []
    lines += [f"Keeping {one.name}: {one.kept_because}." for one in plan.kept]
    data = {
        "garbage": [fields(one, "name size updated") for one in plan.garbage],
        "kept": [fields(one, "name reason=kept_because") for one in plan.kept],
        **fields(plan, "applied size"),
    }
    return Report(True, [*lines, _outcome(plan.size, len(rows), "leftover", yes)], data)


@click.command(short_help="Delete the checkpoints that no rule keeps.")
@options.run(deadline="2m")
@click.option("--keep-last", type=int, metavar="N", help="Keep the newest N.")
@click.option("--keep-every-steps", type=int, metavar="N", help="Keep the first in every N steps.")
@click.option("--keep-best", type=int, metavar="N", help="Keep the N with the best --metric.")
@click.option("--metric", metavar="NAME", help="The score that --keep-best goes by.")
@click.option("--mode", metavar="min|max", help="Which way --metric is better.")
@options.yes
@options.staging_dir
def prune(run: Run, yes: bool, **rules: Any) -> Report:
    """Delete the checkpoints of DIR that no rule keeps. A rule not given is the last job's.

    The latest, pinned ones and those in use stay. Beside a running job it refuses.
    """
    plan = run.plan_prune(**rules)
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
        score = score_text({name: value for name, value in one.scores.items() if name == metric})
        row.insert(2, score or "no score")

    def described(one: CheckpointInfo, keys: str) -> dict[str, Any]:
        return {**fields(one, f"step prefix=name {keys}"), "scores": score_data(one.scores)}

    data = {
        "doomed": [described(one, "size") for one in plan.doomed],
        "kept": [described(one, "kept_for") for one in plan.kept],
        "rules": {"keep_last": plan.keep_last, **dataclasses.asdict(plan.rules)},
        **fields(plan, "applied size obstacle"),
    }
    outcome = _outcome(plan.size, len(plan.doomed), "checkpoint", yes)
    return Report(True, [_describe_rules(plan), *table(rows), outcome], data)


def _describe_rules(plan: PrunePlan) -> str:
    rules, kept = plan.rules, [f"the newest {plan.keep_last}"]
    if rules.keep_every_steps:
        kept.append(f"the first in every {count(rules.keep_every_steps, 'step')}")
    if rules.keep_best:
        way = "lowest" if rules.mode == "min" else "highest"
        kept.append(f"the {rules.keep_best} with the {way} {rules.metric}")
    return f"The rules keep {', and '.join(kept)}."


def _outcome(size: int, number: int, noun: str, is_done: bool) -> str:
    amount = f"{format_size(size)} in {count(number, noun)}"
    outcome = f"Freed {amount}." if is_done else f"Nothing was changed. Add --yes to free {amount}."
    return outcome if number else "Nothing to delete."
