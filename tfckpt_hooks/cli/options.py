"""The arguments and flags that commands share. Their names are public and frozen."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import click

from tfckpt_hooks.policy.units import parse_seconds

Command = TypeVar("Command", bound=Callable[..., Any])

yes = click.option("--yes", is_flag=True, help="Carry the plan out. Without it nothing changes.")
stop_job = click.option(
    "--stop-job", is_flag=True, help="Go on even if that stops a job which is saving there."
)
staging_dir = click.option(
    "--staging-dir", metavar="FOLDER", help="The job's staging_dir, if it set one."
)


def step(purpose: str) -> Callable[[Command], Command]:
    return click.option("--step", "--name", "step", metavar="N|NAME", help=purpose)


def duration(
    flag: str, default: str | None, purpose: str, zero: bool = False
) -> Callable[[Command], Command]:
    def parse(context: object, parameter: object, value: str | None) -> float | None:
        return None if value is None else parse_seconds(value, flag, zero=zero)

    return click.option(
        flag, default=default, metavar="TIME", show_default=True, callback=parse, help=purpose
    )


def run(deadline: str | None) -> Callable[[Command], Command]:
    """The arguments of `open_run`, and `--json`, which `main` acts on."""

    def decorate(command: Command) -> Command:
        for add in [
            duration("--deadline", deadline, "How long to retry a request."),
            click.option(
                "--user-project", metavar="PROJECT", help="Who pays, for a requester-pays bucket."
            ),
            click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object."),
            click.argument("dir"),
        ]:
            command = add(command)
        return command

    return decorate
