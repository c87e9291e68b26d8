"""`tfckpt emulator`."""

from __future__ import annotations

import contextlib
import shlex

import click

from tfckpt_hooks.api import open_run
from tfckpt_hooks.cli.output import Report, note, print_lines
from tfckpt_hooks.errors import CheckpointError, SettingError


@click.command(short_help="Serve a folder as Cloud Storage, on loopback.")
@click.argument("folder", metavar="DIR")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="Default: a free one."
)
@click.option("--faults", metavar="PLAN.json", help="A fault plan.")
def emulator(folder: str, port: int, faults: str | None) -> Report:
    """Emulate Cloud Storage until Ctrl-C, keeping its objects in the local folder DIR.

    It prints the clients' environment as lines for a shell to source. gs://bucket always exists.
    """
    from tfckpt_hooks.testing._faults import FaultPlan, load_plan
    from tfckpt_hooks.testing._redirect import client_environment
    from tfckpt_hooks.testing._server.server import Server
    from tfckpt_hooks.testing._settings import Settings

    path = open_run(folder).dir
    if path.startswith("gs://"):
        raise SettingError(f"DIR is where the emulator keeps objects. Give a folder, not {folder}.")
    try:
        plan = FaultPlan() if faults is None else load_plan(faults)
    except (OSError, ValueError) as error:
        raise SettingError(f"--faults needs a JSON fault plan: {error}.") from error
    settings = Settings(path, port)
    try:
        with contextlib.suppress(KeyboardInterrupt), Server(settings) as server:  # Ctrl-C ends it.
            server.faults.replace(plan)
            _announce(client_environment(settings, server.port))
            server.serve_forever()
    except ImportError as error:
        raise CheckpointError(str(error)) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"The emulator cannot start: {str(error).rstrip('.')}. Check DIR and --port."
        ) from error
    return Report(True, [], {})


def _announce(environment: dict[str, str]) -> None:
    print_lines(f"export {name}={shlex.quote(value)}" for name, value in environment.items())
    note(f"Serving gs://bucket at {environment['STORAGE_EMULATOR_HOST']}. Ctrl-C stops it.")
