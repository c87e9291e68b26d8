"""The `tfckpt` command, with a supervisor that looks more often and kills sooner."""

import functools

from tfckpt_hooks.cli import main
from tfckpt_hooks.cli.commands import run

run.Supervisor = functools.partial(run.Supervisor, look_every=0.05, kill_after=2)
main.main()
