"""Runs each measurement in a fresh process, and cleans up after it."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, TypeVar

import psutil

from tfckpt_hooks.testing import Emulator

ROOT = Path(__file__).resolve().parents[1]
BUCKET, FOLDER = "bucket", "run"
MODEL_DIR = f"gs://{BUCKET}/{FOLDER}"

Row = Dict[str, Any]
T = TypeVar("T")
_MEMORY = Path("/dev/shm")
_numbers = itertools.count(1)


class WatchedEmulator(Emulator):
    def cpu_seconds(self) -> float:
        """Of all running emulators; only one is ever busy."""
        servers = [p for p in psutil.Process().children() if "_server" in " ".join(p.cmdline())]
        return sum(sum(server.cpu_times()[:2]) for server in servers)


class Bench:
    def __init__(self, options: argparse.Namespace, emulator: Emulator, scratch: Path) -> None:
        self.options = options
        self.emulator = emulator
        self.scratch = scratch
        self.work = scratch / "work"  # Emptied by `free`.
        self.crashes = 0
        self.bucket_in_memory = False  # In the section that ran last.

    def pick(self, full: T, quick: T) -> T:
        return quick if self.options.quick else full

    def run_parts(self, parts: dict[str, Callable[[Bench], Row]]) -> Row:
        wanted = self.options.parts or parts
        return {name: part(self) for name, part in parts.items() if name in wanted}

    def child(
        self, target: str, limit: float = 600, env: dict[str, str] | None = None, **arguments: Any
    ) -> Row:
        """Calls `module.function` of `benchmarks.children`. On failure the row has an "error"."""
        self.work.mkdir(exist_ok=True)
        log = self.options.out / "logs" / f"{next(_numbers):03d}-{target}.log"
        ours, theirs = multiprocessing.Pipe()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GCS_")}
        with log.open("w") as output, theirs:
            print(arguments, file=output, flush=True)
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.children", str(theirs.fileno())],
                cwd=ROOT,
                env={
                    **inherited,
                    **self.emulator.environment(),
                    "TMPDIR": str(self.work),
                    "XDG_STATE_HOME": str(self.work),
                    **(env or {}),
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send((target, self.work, arguments))
            row = self._serve(ours, limit)
        except (EOFError, ConnectionError):
            self.crashes += 1
            row = {"error": "crashed"}
        finally:
            # Its own group, so its workers go too. A clean exit would cost one more save.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            ours.close()
            self.emulator.set_faults(None)
        if "error" in row:
            print(f"{target}: {row['error']}; see {log}", file=sys.stderr)
        return {**row, "log": log.name}

    def free(self) -> None:
        for name in self.emulator.names(f"gs://{BUCKET}/"):
            with contextlib.suppress(FileNotFoundError):
                self.emulator.delete(f"gs://{BUCKET}/{name}")
        self.emulator.requests(clear=True)
        shutil.rmtree(self.work, ignore_errors=True)

    @contextlib.contextmanager
    def with_name_limit(self) -> Iterator[None]:
        with self._with_emulator(self.scratch, name_interval=1):
            yield

    @contextlib.contextmanager
    def with_bucket_in_memory(self, room: int) -> Iterator[None]:
        """Or the emulator's writes would slow the disk that the contenders save to."""
        fits = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free > room
        if not (fits and psutil.virtual_memory().available > room):
            print(
                f"\n{_MEMORY} has too little room, so the emulator shares the disk with the saves."
            )
            yield
            return
        self.bucket_in_memory = True
        with self._with_emulator(_MEMORY, name_interval=0):
            yield

    @contextlib.contextmanager
    def _with_emulator(self, parent: Path, name_interval: float) -> Iterator[None]:
        """An emulator's settings are fixed when it starts, so this takes a second one."""
        usual = self.emulator
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(None, "tfckpt-bench-", parent))
            stack.callback(setattr, self, "emulator", usual)
            self.emulator = stack.enter_context(
                WatchedEmulator(folder, name_interval=name_interval)
            )
            yield

    def _serve(self, child: Connection, limit: float) -> Row:
        """Makes the child's calls to the emulator, until its result comes."""
        give_up = time.monotonic() + limit
        while child.poll(max(0, give_up - time.monotonic())):
            method, value = child.recv()
            if method is None:
                return value
            child.send(getattr(self.emulator, method)(*value))
        return {"error": f"passed the time limit of {limit:.0f} s"}


@contextlib.contextmanager
def open_bench(options: argparse.Namespace) -> Iterator[Bench]:
    (options.out / "logs").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Beside the results, since the system's temporary folder may be in memory.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.out)))
        emulator = stack.enter_context(WatchedEmulator(scratch / "gcs", name_interval=0))
        yield Bench(options, emulator, scratch)
