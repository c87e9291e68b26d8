"""The arguments and flags that commands share. Their names are public and frozen."""

from __future__ import annotations

import functools
import shlex
from typing import Any, Callable, TypeVar

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli.output import Report
from tfckpt_hooks.policy.units import parse_seconds

Command = TypeVar("Command", bound=Callable[..., Any])
_WHERE = {"dir", "deadline", "user_project", "staging_dir"}

yes = click.option("--yes", is_flag=True, help="Carry the plan out. Without it nothing changes.")
stop_job = click.option(
    "--stop-job", is_flag=True, help="Go on even if that stops a job which is saving there."
)
staging_dir = click.option(
    "--staging-dir", metavar="FOLDER", help="The job's staging_dir, if it set one."
)


def step(purpose: str) -> Callable[[Command], Command]:
    by_score = "With --step best: the score to go by, in place of the run's own."
    which_way = "With --step best: whether a lower or a higher score is better."
    name = click.option("--step", "--name", "step", metavar="N|NAME|best", help=purpose)
    metric = click.option("--metric", "best_metric", metavar="NAME", help=by_score)
    mode = click.option("--mode", "best_mode", type=click.Choice(["min", "max"]), help=which_way)
    return lambda command: name(metric(mode(command)))


def duration(
    flag: str, default: str | None, purpose: str, zero: bool = False
) -> Callable[[Command], Command]:
    def parse(context: object, parameter: object, value: str | None) -> float | None:
        return None if value is None else parse_seconds(value, flag, zero=zero)

    return click.option(
        flag, default=default, metavar="TIME", show_default=True, callback=parse, help=purpose
    )


def step_or_all(command: Command) -> Command:
    every = click.option("--all", is_flag=True, help="Every checkpoint, in place of the latest.")
    return step("This checkpoint, in place of the latest.")(every(command))


def where(deadline: str | None) -> Callable[[Command], Command]:
    """Adds the arguments of `open_run`, and `--json`, which `main` acts on."""
    json = click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object.")
    payer = click.option(
        "--user-project", metavar="PROJECT", help="Who pays, for a requester-pays bucket."
    )
    patience = duration("--deadline", deadline, "How long to retry a request.")
    return lambda command: click.argument("dir")(json(payer(patience(command))))


def run(deadline: str) -> Callable[[Callable[..., Report]], Callable[..., Report]]:
    """Adds the arguments of `where`, and calls the command with the open `Run` in their place."""

    def decorate(command: Callable[..., Report]) -> Callable[..., Report]:
        @functools.wraps(command)
        def call(**flags: Any) -> Report:
            place = {key: flags.pop(key) for key in _WHERE & flags.keys()}
            metric, mode = flags.pop("best_metric", None), flags.pop("best_mode", None)
            if metric or mode:
                if flags["step"] != "best":
                    raise click.UsageError("--metric and --mode go with --step best")
                with open_run(**{**place, "dir": flags.get("source", place["dir"])}) as source:
                    flags["step"] = source.best(metric=metric, mode=mode)
            with open_run(**place) as opened:
                report = command(opened, **flags)
            return report._replace(data={"dir": opened.dir, **report.data})

        return where(deadline)(call)

    return decorate


def billing() -> str:
    """Returns this call's --user-project, which a command that we advise needs too."""
    project = click.get_current_context().params["user_project"]
    return f" --user-project {shlex.quote(project)}" if project else ""
