"""Runs one measurement for the harness, which is at the other end of a pipe."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, Callable


class RemoteEmulator:
    """The harness's emulator. Arguments are positional, and calls come from one thread."""

    def __init__(self, harness: Connection) -> None:
        self._harness = harness

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._harness.send((method, arguments))
            return self._harness.recv()

        return call


def main() -> None:
    harness = Connection(int(sys.argv[1]))
    target, work, arguments = harness.recv()
    module, name = target.split(".")
    try:
        function = getattr(importlib.import_module(f"benchmarks.children.{module}"), name)
        harness.send((None, function(RemoteEmulator(harness), work, **arguments)))
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # Exit handlers would wait for saves.


if __name__ == "__main__":
    main()
