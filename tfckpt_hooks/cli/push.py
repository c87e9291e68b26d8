"""`tfckpt push`: works out what SOURCE is, and hands it on."""

from __future__ import annotations

import re
from pathlib import Path

import click

from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.local_stage import find_stage
from tfckpt_hooks.cli.output import Report, some_of
from tfckpt_hooks.cli.push_folder import push_folder
from tfckpt_hooks.cli.push_source import read_source
from tfckpt_hooks.cli.push_stage import push_stage
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.formats.names import NO_STEP, split_prefix, step_of
from tfckpt_hooks.stage.stage import Stage, stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, parse_location, require_restorable

_GENERATED_STAGE_NAME = re.compile(r".*-[0-9a-f]{16}")


@click.command(short_help="Finish a dead job's stage, or publish a checkpoint folder.")
@click.argument("source", callback=lambda _, __, value: parse_location(value, "SOURCE"))
@options.directory
@options.step("Of a checkpoint folder, publish only this checkpoint.")
@options.common(deadline="10m")
def push(
    source: Location,
    location: Location,
    step: str | None,
    deadline: float,
    user_project: str | None,
) -> Report:
    """Publish SOURCE to DIR. If it is interrupted, the same command goes on from there.

    SOURCE is a local folder of checkpoints, or what a dead job staged: its staging_dir, its
    stage, or a step's folder in that. This takes the run over, which stops a job that is still
    saving to it.
    """
    if source.bucket:
        raise SettingError(f"SOURCE must be on this machine, not {source}. DIR comes second.")
    require_restorable(location)
    folder = Path(source.path)
    stage = _find_stage_at(folder, location)
    if stage and step is not None:
        raise SettingError("A stage is published whole and in order, so leave --step out.")
    if not stage and (location.contains(folder) or _is_inside(location, source)):
        raise SettingError(f"SOURCE and DIR overlap. Give a DIR that is apart from {source}.")
    with Connection(location, deadline, user_project) as connection:
        if stage:
            outcome = push_stage(connection, stage)
        else:
            with read_source(source, step, deadline) as checkpoints:
                outcome = push_folder(connection, checkpoints)

    every = [*outcome.published, *outcome.present, *filter(None, [outcome.latest])]
    by_number = len({split_prefix(prefix)[0] for prefix in every}) == 1 and len(
        _numbers(every)
    ) == len(every)
    lines = [
        f"{heading}: {some_of(_numbers(prefixes) if by_number else prefixes)}."
        for heading, prefixes in [
            ("Published", outcome.published),
            ("There already", outcome.present),
        ]
        if prefixes
    ] or ["No step to publish."]
    latest = _numbers([outcome.latest or ""])
    if outcome.latest is not None:
        lines.append(f"{location} is at {f'step {latest[0]}' if by_number else outcome.latest}.")
    data = {
        "source": str(source),
        "dir": str(location),
        "published": _numbers(outcome.published),
        "present": _numbers(outcome.present),
        "latest": latest[0] if latest else None,
        "published_names": outcome.published,
        "present_names": outcome.present,
        "latest_name": outcome.latest,
        "problems": outcome.problems,
    }
    return Report(not outcome.problems, lines + outcome.problems, data)


def _numbers(prefixes: list[str]) -> list[int]:
    return sorted(step for step in map(step_of, prefixes) if step != NO_STEP)


def _find_stage_at(source: Path, location: Location) -> Stage | None:
    """None if `source` has nothing to do with stages. Raises if it is another run's."""
    source = source.resolve()
    if source.parent.name == "steps" and _is_stage(source.parent.parent):
        source = source.parent.parent
    elif source.name == "steps" and _is_stage(source.parent):
        source = source.parent
    if _is_stage(source):
        # A renamed stage no longer says whose it is; the check against the run then decides.
        expected = stage_folder(source, location).name
        if source.name != expected and _GENERATED_STAGE_NAME.fullmatch(source.name):
            raise SettingError(
                f"{source} is the stage of another model_dir than {location}, so nothing was "
                "changed. Give DIR as the job had it; the stage's name begins with a hint."
            )
        return Stage(source, Disk())
    stages = sorted(p.name for p in source.iterdir() if _is_stage(p)) if source.is_dir() else []
    stage = find_stage(source, location) if stages else None
    if stages and not stage:
        raise SettingError(
            f"{source} holds no stage for {location}, so nothing was changed. Give DIR as the job "
            f"had it. Stages there: {some_of(stages)}."
        )
    return stage


def _is_stage(folder: Path) -> bool:
    stage = Stage(folder, Disk())
    try:
        return stage.steps.is_dir() and (stage.side.is_dir() or stage.lock_file.is_file())
    except PermissionError:  # Such as lost+found, on a disk of its own.
        return False


def _is_inside(inner: Location, outer: Location) -> bool:
    return not inner.bucket and outer.contains(Path(inner.path))
