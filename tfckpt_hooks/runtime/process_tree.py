"""Runs a command apart from our terminal's signals, and ends all that it has started."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Mapping, Sequence

_PR_SET_CHILD_SUBREAPER = 36
_PARENT = 4
# Its input ends only if we are killed. The command is then stopped, and does not run on unwatched.
_GUARD = '''read _; kill -s TERM -- "-$0" && kill -s CONT -- "-$0" || exit
for _ in $(seq 60); do sleep 1; kill -s 0 -- "-$0" || exit; done; kill -s KILL -- "-$0"'''


class ProcessTree:
    """A command, its process group, and on Linux whatever has left that group.

    It reaps every child of this process, as a container's first process must.
    """

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._others = _descendants(set())
        # In a session of its own it can still read our terminal, which a background group cannot.
        self._command = subprocess.Popen(
            argv, env=environment, start_new_session=True, close_fds=False
        )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._command.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._others.add(self._guard.pid)
        self._terminated: set[int] = set()

    def status(self) -> int | None:
        """Returns the command's exit status as a shell gives it, or None while it runs."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, how = ended
                if pid == self._command.pid:
                    code = os.WEXITSTATUS(how) if os.WIFEXITED(how) else 128 + os.WTERMSIG(how)
                    self._command.returncode = code
        status: int | None = self._command.returncode
        return status

    def terminate(self) -> bool:
        """Sends SIGTERM to each group that has not had it. Returns whether all have gone."""
        groups = self._groups()
        for group in groups - self._terminated:
            _send(group, signal.SIGTERM)
            _send(group, signal.SIGCONT)  # A stopped process would not hear it.
        self._terminated |= groups
        return not groups

    def kill(self) -> bool:
        """Sends SIGKILL to all that is left. Returns whether all have gone."""
        return not [group for group in self._groups() if _send(group, signal.SIGKILL)]

    def close(self) -> None:
        self._guard.kill()
        self._guard.communicate()

    def _groups(self) -> set[int]:
        self.status()
        groups = {self._command.pid}
        for pid in _descendants(self._others):
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(pid))
        # In a container, what is entered from outside has group 0, which to `killpg` means ours.
        return {group for group in groups - {0, os.getpgrp()} if _send(group, 0)}


def stat_field(pid: str, number: int) -> int:
    """Returns what Linux tells of a process, by the field's number in proc(5)."""
    return int(Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[number - 3])


def _send(group: int, number: int) -> bool:
    """Signals a process group, and returns whether it has a member that we may signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _descendants(excluded: set[int]) -> set[int]:
    """Returns this process's, but for the `excluded` and theirs."""
    children = collections.defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError):  # It may end at any moment.
            children[stat_field(pid, _PARENT)].append(int(pid))
    found = [os.getpid()]
    for parent in found:
        found += (child for child in children.pop(parent, ()) if child not in excluded)
    return set(found[1:])
