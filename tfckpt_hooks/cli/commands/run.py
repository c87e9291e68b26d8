"""`tfckpt run`."""

from __future__ import annotations

from typing import Any, NoReturn

import click

from tfckpt_hooks.api import lookout_for, open_run
from tfckpt_hooks.cli import options
from tfckpt_hooks.cli.output import note
from tfckpt_hooks.operations.supervise import Supervisor
from tfckpt_hooks.runtime.clock import Clock


@click.command("run", short_help="Run a training command until the run is finished.")
@click.argument("dir")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@options.duration("--hang-timeout", None, "A step that takes this long hangs. Default: learnt.")
@click.option("--before-restart", metavar="COMMAND", help="A shell line to run before a restart.")
@click.option("--max-restarts", type=click.IntRange(0), metavar="N", help="Give up after so many.")
@click.option("--user-project", metavar="PROJECT", help="Who pays, for a requester-pays bucket.")
def supervise(
    dir: str, command: tuple[str, ...], user_project: str | None, **rules: Any
) -> NoReturn:
    """Run COMMAND, which trains in DIR, and start it again after a crash, a kill or a hang.

    It ends when training does, after divergence, a takeover or a refused setting, or after 3 starts
    in a row without progress. It exits with the command's status.
    """
    with open_run(dir, deadline="40s", user_project=user_project) as run:
        end = Supervisor(lookout_for(run).look, Clock(), **rules).run(command)
    note(f"tfckpt run: {end.reason}")
    raise click.exceptions.Exit(end.status)
