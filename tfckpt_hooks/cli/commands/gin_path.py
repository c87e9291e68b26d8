"""`tfckpt gin-path`."""

from __future__ import annotations

from pathlib import Path

import click

from tfckpt_hooks.cli.output import Report
from tfckpt_hooks.errors import SettingError

_PACKAGE_FOLDER = Path(__file__).absolute().parents[2]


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
