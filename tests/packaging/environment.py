"""A throw-away environment that borrows the running stack's packages, but not this checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

_STACK = Path(sysconfig.get_path("purelib"))


def run(*command, cwd):
    """Returns what the command prints."""
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


class Environment:
    """pip sees the borrowed packages as installed, and as outside the environment: not its own."""

    def __init__(self, folder, hidden=()):
        self.folder = folder
        self.python = folder / "bin" / "python"
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
        self.pip("uninstall", "--yes", "setuptools")  # T5 needs the stack's own.

        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in _STACK.iterdir():
            if "tfckpt" not in entry.name and entry.name.split("-")[0] not in hidden:
                (borrowed / entry.name).symlink_to(entry)
        (self.site_packages,) = folder.glob("lib/python*/site-packages")
        link = f"import site; site.addsitedir({os.fspath(borrowed)!r})\n"
        (self.site_packages / "borrowed.pth").write_text(link)

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", "--quiet", *arguments, cwd=self.folder)

    def would_install(self, *arguments):
        report = json.loads(self.pip("install", "--dry-run", "--report=-", *arguments))
        return {item["metadata"]["name"].lower().replace("_", "-") for item in report["install"]}
