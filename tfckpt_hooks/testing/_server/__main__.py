"""The child process of an `Emulator`: settings on standard input, the port on standard output."""

from __future__ import annotations

import json
import os
import sys
import threading
import time

from tfckpt_hooks.testing._server.server import Server
from tfckpt_hooks.testing._settings import Settings


def main(parent: int) -> None:
    try:
        server = Server(Settings(**json.load(sys.stdin)))
    except (OSError, ImportError) as error:
        print(json.dumps({"error": str(error)}))
        return
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps({"port": server.port}), flush=True)
    # Waiting for a pipe to close would not do: the parent's forks keep it open.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
