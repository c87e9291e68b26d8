"""Training jobs as processes, for tests to signal."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

from tests.training.support import eventually


class Job:
    def __init__(self, command, log_path):
        self._log_path = log_path
        with open(log_path, "w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def trained(self):
        return [int(step) for step in re.findall(r"trained (\d+)", self.log)]

    def wait_for(self, text):
        eventually(lambda: text in self.log or self.process.poll() is not None)
        assert text in self.log

    def stop(self, number):
        self.process.send_signal(number)
        return self.process.wait(90)


@contextlib.contextmanager
def starting(module, model_dir, log_folder, wrap=list):
    """Yields a function that starts `module` as a job. Jobs still running at the end are killed."""
    jobs = []

    def start(max_steps=10**6, **settings):
        command = [sys.executable, "-m", module, model_dir, str(max_steps), json.dumps(settings)]
        jobs.append(Job(wrap(command), log_folder / f"{len(jobs)}.log"))
        return jobs[-1]

    try:
        yield start
    finally:
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.process.pid, signal.SIGKILL)
            job.process.wait()
            print(job.log)
