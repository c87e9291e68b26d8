"""Why each of a run's checkpoints is kept."""

from __future__ import annotations

from typing import Container, Mapping

from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.policy.retention import BEST, RECENT, SaverRetention, reasons_to_keep
from tfckpt_hooks.run.inventory import Inventory
from tfckpt_hooks.run.scores import Scores, values_of


def explain_keeping(
    inventory: Inventory,
    retention: SaverRetention | None,
    scores: Mapping[str, Scores],
    pinned: Container[str],
    in_use: Container[str],
    as_a_job: bool,
) -> dict[str, list[str]]:
    """By prefix. A job, unlike `prune`, counts and deletes only what the state file lists."""
    state, latest = inventory.state, inventory.latest_prefix
    listed = set(map(prefix_of, (state.latest, *state.paths) if state else ()))
    leaving = inventory.retiring.difference(scores) if as_a_job else ()
    steps = [one for one in inventory.steps if one.has_all_files and one.prefix not in leaving]
    unlisted = {one.prefix for one in steps if one.prefix not in listed}
    if not as_a_job:  # Those after the latest may be a commit in progress.
        unlisted = {one.prefix for one in steps if one.step > step_of(latest or "")}
    uncounted = {one.step for one in steps if one.prefix in pinned or one.prefix in unlisted}
    by_rule: dict[int, list[str]] = {}
    if retention:
        timed = set(map(step_of, state.timed if state else ()))
        values = values_of(retention.metric, {s.prefix: scores.get(s.prefix, {}) for s in steps})
        numbers = sorted({one.step for one in steps})
        retiring = set(map(step_of, inventory.retiring if as_a_job else ()))
        by_rule = reasons_to_keep(retention, numbers, uncounted, timed, values, retiring)
    judged, reasons = {one.prefix for one in steps}, {}
    for one in inventory.checkpoints:
        marks = [("latest", [latest]), ("pinned", pinned), ("in use", in_use)]
        own = [mark for mark, prefixes in marks if one.prefix in prefixes]
        own += by_rule.get(one.step, []) if one.prefix in judged else []
        if "latest" in own and RECENT in own:
            own.remove(RECENT)
        if as_a_job and one.prefix in inventory.retiring:
            own = [reason for reason in own if reason in ("pinned", "in use", BEST)]
        elif retention and not own and one.prefix in unlisted:
            own = ["unlisted"]
        reasons[one.prefix] = own
    return reasons
