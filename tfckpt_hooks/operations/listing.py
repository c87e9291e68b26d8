"""Describes what a run holds, and what is still staged for it on this machine."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.names import INDEX, prefix_of
from tfckpt_hooks.formats.state import State
from tfckpt_hooks.operations.results import CheckpointInfo, Listing, StagedInfo, StageInfo
from tfckpt_hooks.policy.retention import RECENT, SaverRetention, reasons_to_keep
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.publish import leftovers
from tfckpt_hooks.run import holds
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.inventory import RunView
from tfckpt_hooks.run.keeping import facts_of
from tfckpt_hooks.run.latest import Latest
from tfckpt_hooks.run.scores import read_scores
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.stage import Stage, stage_folder, step_in
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location

_MOST_PAGES = 20  # Of the folders below the run's, which may hold a whole data set.


def list_run(view: RunView, pool: ThreadPool, stage: Stage | None) -> Listing:
    reader, latest = view.reader, (view if stage else view.require_run()).latest()
    checkpoints = describe(view, pool, latest)
    problems = [latest.problem] if latest.problem else []
    partial = [
        view.handle(stored)
        for stored, info in zip(view.checkpoints, checkpoints)
        if not (info.whole or info.retiring)
    ]
    if partial:
        problems.append(f"Checkpoints that are not whole: {some_of(partial)}.")
    every = itertools.chain.from_iterable(reader.pages(name, True) for name in view.folders)
    pages = list(itertools.islice(every, _MOST_PAGES + 1))
    whole = {info.name for info in checkpoints if info.whole}
    return Listing(
        basename=view.basename,
        checkpoints=checkpoints,
        folder_size=view.size + sum(info.size for page in pages for info in page.objects),
        folder_size_is_exact=len(pages) <= _MOST_PAGES,
        starts_from=latest.elsewhere,
        unchecked=latest.target.verdict.unknown if latest.target and not latest.fault else None,
        stage=describe_stage(stage, _find_refusals(stage, view)) if stage else None,
        problems=tuple(problems),
        remedy=view.remedy(latest, whole) if problems else None,
    )


def describe(
    view: RunView, pool: ThreadPool, latest: Latest, pruning: SaverRetention | None = None
) -> tuple[CheckpointInfo, ...]:
    """Describes each checkpoint, and why the last job's rules, or those for `pruning`, keep it."""
    reader, state = view.reader, view.state or State("")
    retiring, pinned = view.retiring, view.pinned()
    saved = dict(zip(map(prefix_of, state.paths), state.timestamps))
    named, is_ours = None if latest.elsewhere else view.latest_prefix, names.OURS in view.folders
    in_use = holds.in_use(reader) if is_ours else ()
    beat = reader.heartbeat() if is_ours and not pruning else None
    retention = pruning or (beat.retention if beat else None)
    metric = retention.metric if retention else None
    scores = read_scores(reader, pool, view.checkpoints, metric) if is_ours else {}
    whole = {one.prefix: one for one in view.steps if one.has_all_files}
    steps = {one.step for one in whole.values()}
    facts = facts_of(state, whole.values(), pinned, scores, metric)
    if pruning:  # Unlike a job it counts unlisted ones, but a later one may be in mid-commit.
        later = {step for step in steps if step > names.step_of(state.latest)}
        facts = facts._replace(unlisted=later, retiring=set())
    facts = facts._replace(listed=steps - facts.unlisted)
    by_rule = reasons_to_keep(retention, facts) if retention else {}
    now = reader.now()

    def kept_for(one: Checkpoint) -> tuple[str, ...]:
        marks = [("latest", [named]), ("pinned", pinned), ("in use", in_use)]
        reasons = [mark for mark, prefixes in marks if one.prefix in prefixes]
        if retention and one.prefix in whole:
            reasons += [r for r in by_rule[one.step] if (r, one.prefix) != (RECENT, named)]
            if not reasons and one.step in facts.unlisted and one.step not in facts.retiring:
                reasons.append("unlisted")
        return tuple(reasons)

    def is_whole(one: Checkpoint) -> bool:
        if one.is_v1:
            return reader.is_tensorflows(one)
        return one.has_all_files and (one.prefix != named or latest.may_load)

    return tuple(
        CheckpointInfo(
            step=one.number,
            name=one.prefix,
            label=view.label(one),
            path=reader.url(one.prefix),
            format="V1" if one.is_v1 else "V2",
            size=one.size,
            saved=saved.get(one.prefix, one.updated),
            updated=one.updated,
            shards=one.shard_count,
            whole=is_whole(one),
            latest=one.prefix == named,
            pinned=one.prefix in pinned,
            retiring=one.prefix in retiring,
            scores=dict(scores.get(one.prefix, {})),
            kept_for=kept_for(one),
            age=max(0.0, now - one.updated),
        )
        for one in view.checkpoints
    )


def find_stage(staging_dir: Path, location: Location) -> Stage | None:
    if location.contains(staging_dir):  # No job stages there.
        return None
    folder = stage_folder(staging_dir, location)
    if staging_dir.name == folder.name and not folder.is_dir():
        folder = staging_dir  # The stage itself, which is what the job's messages name.
    return Stage(folder, Disk()) if folder.is_dir() else None


def describe_stage(stage: Stage, refusals: dict[Path, str]) -> StageInfo:
    with stage.explaining_errors():
        sizes = {staged.save.folder: staged.size for staged in stage.sealed_steps()}
        for path in stage.step_folders():
            with contextlib.suppress(FileNotFoundError):  # Its job may be removing it.
                if path not in sizes and (path / INDEX).is_file():  # Its manifest can be rebuilt.
                    sizes[path] = sum(file.stat().st_size for file in path.iterdir())
        found = (
            StagedInfo(step_in(path), str(path), sizes.get(path), refusals.get(path))
            for path in stage.step_folders()
        )
        return StageInfo(str(stage.folder), stage.is_in_use(), tuple(found))


def _find_refusals(stage: Stage, view: RunView) -> dict[Path, str]:
    """Returns the staged folders that neither a restart nor a push would commit, and why."""
    with stage.explaining_errors():
        if not stage.step_folders() or stage.is_in_use():
            return {}
        diagnosis = view.diagnose(stage.basename() or view.basename)
        run_id = "" if diagnosis.rolled_back else leftovers.run_id_of(view.reader, stage)
        return leftovers.plan(view.reader, stage, diagnosis, run_id, read=False).refused
