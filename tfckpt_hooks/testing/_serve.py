"""Runs the emulator in the foreground, for the command line."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable

from tfckpt_hooks.testing._faults import FaultPlan
from tfckpt_hooks.testing._redirect import client_environment
from tfckpt_hooks.testing._server.server import Server
from tfckpt_hooks.testing._settings import Settings


def serve(
    folder: str | os.PathLike[str],
    port: int,
    plan: FaultPlan | None,
    announce: Callable[[dict[str, str]], None],
) -> None:
    """Serves until interrupted. Once listening, gives `announce` the clients' environment.

    Raises OSError if the port or folder is in use, and ImportError without the `testing` extra.
    """
    settings = Settings(str(Path(folder).expanduser().absolute()), port)
    with Server(settings) as server:
        server.faults.replace(plan or FaultPlan())
        announce(client_environment(settings, server.port))
        server.serve_forever()
