"""usage: fork_server.py MODULE...

Imports the modules once, then runs each Python command line that it is sent in a fork. Importing
T5 takes far longer than training the tiny one, and neither TensorFlow nor gin can be reset.
"""

import gc
import importlib
import json
import os
import runpy
import sys


class WithoutOurPackage:
    """An import hook that stands for a machine where the package was never installed."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "tfckpt_hooks":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def serve(replies):
    """Answers each job with its process id, then its exit status. Returns only in a fork."""
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, file=replies, flush=True)
        _, status = os.waitpid(pid, 0)
        code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
        print(code, file=replies, flush=True)
    sys.exit()


def become(argv, cwd, environment, log, installed):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.update(environment)
    assert "tfckpt_hooks" not in sys.modules
    if not installed:
        sys.meta_path.insert(0, WithoutOurPackage)
    if argv[0] == "-m":
        sys.argv, sys.path[0] = argv[1:], cwd
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = argv, os.path.dirname(argv[0])
        runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)
        for module in sys.argv[1:]:
            importlib.import_module(module)
        gc.freeze()  # Or each fork's collector copies the whole heap, which takes seconds.
        job = serve(pipe)
    become(**job)
