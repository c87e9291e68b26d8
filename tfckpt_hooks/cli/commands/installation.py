"""What is installed: `tfckpt --version` and `tfckpt gin-path`."""

from __future__ import annotations

from pathlib import Path

import click

from tfckpt_hooks.cli.output import Report, print_lines
from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.doctor import installed_version

_PACKAGE_FOLDER = Path(__file__).absolute().parents[2]


def print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        print_lines([f"tfckpt {installed_version('tfckpt-hooks') or '(not installed)'}"])
        context.exit()


@click.command("gin-path", short_help="Print the path of a packaged gin file.")
@click.argument("name", default="staged_gcs.gin")
def gin_path(name: str) -> Report:
    """Print the absolute path of staged_gcs.gin, or of NAME, for --gin_file."""
    packaged = {path.name: path for path in _PACKAGE_FOLDER.glob("*.gin")}
    path = packaged.get(name) or packaged.get(f"{name}.gin")
    if path is None:
        choices = " or ".join(sorted(packaged)) or "none: reinstall tfckpt-hooks"
        raise SettingError(f"No gin file named {name!r} is packaged. Choose {choices}.")
    return Report(True, [str(path)], {})
