"""The entry point: finds the command, and turns however it ends into an exit status."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from typing import NoReturn, Sequence

import click

from tfckpt_hooks.cli import output
from tfckpt_hooks.cli.commands.doctor import doctor
from tfckpt_hooks.cli.commands.emulator import emulator
from tfckpt_hooks.cli.commands.gc_prune import gc, prune
from tfckpt_hooks.cli.commands.gin_path import gin_path
from tfckpt_hooks.cli.commands.ls import ls
from tfckpt_hooks.cli.commands.pin_score import pin, score, unpin
from tfckpt_hooks.cli.commands.push_pull_copy import copy, pull, push
from tfckpt_hooks.cli.commands.report import report
from tfckpt_hooks.cli.commands.run import supervise
from tfckpt_hooks.cli.commands.show_export import export, show
from tfckpt_hooks.cli.commands.status_save import save, status
from tfckpt_hooks.cli.commands.verify_repair import repair, verify
from tfckpt_hooks.errors import CheckpointError, RetriesExhausted, SettingError
from tfckpt_hooks.operations.doctor import installed_version

SOUND, FAULT, WRONG_CALL = 0, 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # What a shell reports for SIGINT and SIGPIPE.
_COMMANDS = [report, ls, verify, repair, gc, push, pin, unpin, doctor, emulator, gin_path]
_COMMANDS += [pull, copy, show, export, status, save, score, prune, supervise]
_ERROR_KINDS = {FAULT: "fault", WRONG_CALL: "usage", INTERRUPTED: "interrupted"}


def print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        output.print_lines([f"tfckpt {installed_version('tfckpt-hooks') or '(not installed)'}"])
        context.exit()


@click.group(
    commands={str(command.name): command for command in _COMMANDS},
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=print_version,
    help="Show the version and exit.",
)
def tfckpt() -> None:
    """See and mend a TensorFlow run. DIR is its model_dir: gs://BUCKET/FOLDER or a folder.

    Exits with 0 when all is sound, 1 when a fault was found, and 2 for a wrong call.
    """


def main() -> NoReturn:
    if not sys.warnoptions:  # Google's libraries warn of the age of Python at every start.
        warnings.simplefilter("ignore")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before we started, as by `2>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Or Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    try:
        with output.showing_log():
            return _run_and_explain(list(arguments))
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError:  # The error is on stderr already; stdout, on a full disk, takes no JSON.
        return FAULT
    except KeyboardInterrupt:  # A second Ctrl-C, while the first was being explained.
        return INTERRUPTED


def _run_and_explain(arguments: list[str]) -> int:
    as_json = "--json" in itertools.takewhile(lambda word: word != "--", arguments)
    try:
        return _invoke(arguments, as_json)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tfckpt"
        code, message = WRONG_CALL, f"{_sentence(error.format_message())} See `{command} --help`."
    except SettingError as error:
        code, message = WRONG_CALL, str(error)
    except RetriesExhausted as error:
        code, message = FAULT, f"{error}. Try again, or wait longer with --deadline."
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError) as error:
        code, message = FAULT, _sentence(str(error))
    except KeyboardInterrupt:
        code, message = INTERRUPTED, "Interrupted. It is safe to run the command again."
    output.note(message if code == INTERRUPTED else f"error: {message}")
    if as_json:
        output.print_json({"ok": False, "error": {"kind": _ERROR_KINDS[code], "message": message}})
    return code


def _invoke(arguments: list[str], as_json: bool) -> int:
    if not arguments:
        click.echo(tfckpt.get_help(click.Context(tfckpt, info_name="tfckpt")), err=True)
        return WRONG_CALL
    # Not through click's own main, which ends Ctrl-C and a closed pipe with the status of a fault.
    with tfckpt.make_context("tfckpt", arguments) as context:
        result: output.Report = tfckpt.invoke(context)
    if as_json:
        output.print_json({"ok": result.ok, **result.data})
    else:
        output.print_lines(result.lines)
    return SOUND if result.ok else FAULT


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "?)")) else f"{text}."
