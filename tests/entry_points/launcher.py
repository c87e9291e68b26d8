"""Runs Python command lines in forks of a process that has made the slow imports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Dict, List, Optional

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
TINY_T5 = ROOT / "examples" / "tiny_t5"
RETRIES = 15  # TensorFlow's, enough to outlast the limit on one name.


@dataclass
class StockView:
    """A run, as TensorFlow sees it without this package."""

    files: List[str]
    latest_path: Optional[str]
    latest_step: Optional[int]
    weights: Dict[int, str]  # A digest for each step.
    loss_steps: List[int]
    has_graph_event: bool

    @property
    def steps(self):
        return list(self.weights)


def environment_for(emulator, retries=RETRIES):
    return {
        **os.environ,
        **emulator.environment(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TINY_T5), os.environ.get("PYTHONPATH")])),
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "GCS_RETRY_CONFIG_MAX_RETRIES": str(retries),  # It reads this as it loads.
    }


class Launcher:
    """One job at a time. Each job's output is returned, and printed for a failing test to show."""

    def __init__(self, emulator, modules, scratch, log=None, retries=RETRIES):
        self._scratch = scratch
        self._server = subprocess.Popen(
            emulator.command([sys.executable, str(PROGRAMS / "fork_server.py"), *modules]),
            env=environment_for(emulator, retries),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

    def close(self):
        self._server.communicate()

    def run(self, *argv, fails=False, **options):
        with self.running(argv, **options) as job:
            status = job.wait()
        assert (status != 0) == fails, f"exit status {status}"
        return job.output()

    def kill_at(self, text, *argv):
        with self.running(argv) as job:
            job.wait_for(text)

    def stock_view(self, model_dir, **options):
        report = self._scratch / "report.json"
        self.run(PROGRAMS / "read_run.py", model_dir, report, installed=False, **options)
        found = json.loads(report.read_text())
        return StockView(**{**found, "weights": dict(found["weights"])})

    @contextlib.contextmanager
    def running(self, argv, installed=True, cwd=None, environment=None):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        log = folder / "log"
        log.touch()
        request = {
            "argv": [str(argument) for argument in argv],
            "cwd": str(cwd or folder),
            "environment": {"XDG_STATE_HOME": str(self._scratch), **(environment or {})},
            "log": str(log),
            "installed": installed,
        }
        print(json.dumps(request), file=self._server.stdin, flush=True)
        job = _Job(self._server.stdout, log)
        try:
            yield job
        finally:
            job.kill()
            print("$ python", *argv, "\n" + job.output())


class _Job:
    def __init__(self, replies, log):
        self._replies = replies
        self._log = log
        self._status = None
        self.pid = int(replies.readline())

    def output(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def wait_for(self, text):
        while text not in self.output():
            os.kill(self.pid, 0)  # Raises if the job has ended without saying it.
            time.sleep(0.05)

    def wait(self):
        if self._status is None:
            self._status = int(self._replies.readline())
        return self._status

    def kill(self):
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.wait()
