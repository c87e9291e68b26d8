"""The arguments and flags that commands share. Their names are public and frozen."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, TypeVar

import click

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy.units import parse_seconds
from tfckpt_hooks.stage.stage import parse_staging_dir
from tfckpt_hooks.storage.location import Location, parse_location

Command = TypeVar("Command", bound=Callable[..., Any])


def _parse_directory(value: str) -> Location:
    return parse_location(value, "DIR")


directory = click.argument(
    "location", metavar="DIR", callback=lambda _, __, value: _parse_directory(value)
)
yes = click.option("--yes", is_flag=True, help="Carry the plan out. Without it nothing changes.")


def staging_dir(must_exist: bool) -> Callable[[Command], Command]:
    def parse(value: str | None) -> Path:
        folder = parse_staging_dir(value)
        # A typo would read as "nothing is staged", and gc would delete what the stage needs.
        if must_exist and value is not None and not folder.is_dir():
            raise SettingError(
                f"--staging-dir {folder} is not a folder. Check the spelling, or leave it out."
            )
        return folder

    return click.option(
        "--staging-dir",
        metavar="FOLDER",
        callback=lambda _, __, value: parse(value),
        help="The job's staging_dir, if it set one.",
    )


def step(purpose: str) -> Callable[[Command], Command]:
    return click.option("--step", "--name", "step", metavar="N|NAME", help=purpose)


def duration(
    flag: str, default: str | None, purpose: str, zero: bool
) -> Callable[[Command], Command]:
    return click.option(
        flag,
        default=default,
        metavar="TIME",
        show_default=True,
        callback=lambda _, __, value: (
            None if value is None else parse_seconds(value, flag, zero=zero)
        ),
        help=purpose,
    )


def common(deadline: str | None) -> Callable[[Command], Command]:
    """The flags of every command that opens a run. `main` acts on `--json`."""

    def decorate(command: Command) -> Command:
        command = duration("--deadline", deadline, "How long to retry a request.", False)(command)
        command = click.option(
            "--user-project", metavar="PROJECT", help="Who pays, for a requester-pays bucket."
        )(command)
        return click.option(
            "--json", is_flag=True, expose_value=False, help="Print one JSON object."
        )(command)

    return decorate
