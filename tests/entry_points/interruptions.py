"""T5's own program on a TPU VM, its data in the bucket, through an outage, a shutdown and a loss.

`scripts/demo --pod` tells this story too, so it must also run to its end with stock TensorFlow.
"""

import contextlib
import os
import re
import shutil
import signal
import time
from dataclasses import dataclass
from typing import List, Optional

from tests.entry_points.launcher import RETRIES, ROOT, StockView
from tests.entry_points.tiny_t5 import TINY, bind, data_in_bucket, on_tpu, t5, until
from tfckpt_hooks.testing import Fault, FaultPlan

STEPS_BETWEEN = 20
_STILL_SECONDS = 6.0
_GIVE_UP_SECONDS = 300.0
_PROGRESS = re.compile(
    r"^I\d{4} .*?\] (?:Restoring parameters from \S+-(\d+)|"
    r"(Running local_init_op)|Enqueue next \((\d+)\))",
    re.MULTILINE,
)


@dataclass
class Session:
    first: int  # The step that it began at.
    loops: List[int]  # The length of each loop that it began.

    @property
    def finished(self):
        """The step that its loops had surely reached."""
        return self.first + sum(self.loops[:-1])


@dataclass
class Interruption:
    finished: int
    resumed_at: int
    hung: bool = False
    exit_status: Optional[int] = None

    @property
    def steps_redone(self):
        return max(0, self.finished - self.resumed_at)


@dataclass
class Story:
    outage: Interruption
    shutdown: Interruption
    loss: Interruption
    after_shutdown: StockView
    at_end: StockView
    last_step: int
    exit_status: int
    outputs: List[str]


def sessions_in(output):
    sessions, restored = [], 0
    for step, begun, steps in _PROGRESS.findall(output):
        if step:
            restored = int(step)
        elif begun:
            sessions.append(Session(restored, []))
            restored = 0
        else:
            sessions[-1].loops.append(int(steps))
    return [session for session in sessions if session.loops]


class _Machine:
    """Launches one job after another, each on a new disk."""

    def __init__(self, launcher, command, disk):
        self.jobs = []
        self._launcher, self._command, self._disk = launcher, command, disk
        self._running = contextlib.ExitStack()

    def launch(self, last_step=10**9):
        self.close()
        environment = {"XDG_STATE_HOME": str(self._disk)}
        argv = [*self._command, until(last_step)]
        running = self._launcher.running(argv, cwd=ROOT, environment=environment)
        self.jobs.append(self._running.enter_context(running))

    def close(self):
        self._running.close()
        shutil.rmtree(self._disk, ignore_errors=True)

    def sessions(self):
        return [session for job in self.jobs for session in sessions_in(job.output())]

    def wait_until(self, condition, limit=_GIVE_UP_SECONDS):
        give_up = time.monotonic() + limit
        while not condition():
            os.kill(self.jobs[-1].pid, 0)  # Raises if the job has ended.
            if time.monotonic() > give_up:
                raise TimeoutError("the job stands still")
            time.sleep(0.2)

    def train_in_session(self, number, limit=_GIVE_UP_SECONDS):
        """Waits until that session has trained for a while, and returns the step it began at."""
        self.wait_until(lambda: len(self.sessions()) > number, limit)
        self.wait_until(lambda: sum(self.sessions()[number].loops[:-1]) >= STEPS_BETWEEN)
        return self.sessions()[number].first

    def stop(self, *signals):
        for number in signals:
            os.kill(self.jobs[-1].pid, number)
        status = self.jobs[-1].wait()
        return status if status >= 0 else 128 - status  # As a shell shows it.


def go_through(launcher, emulator, model_dir, flags, disk, patience=60, tell=lambda news: None):
    """A job that does not train within `patience` seconds of the outage's end is started again."""
    far_apart = bind("utils.run.save_checkpoints_steps", 10**6)
    command = t5(model_dir, TINY, *flags, *on_tpu(), *data_in_bucket(), far_apart)
    with contextlib.closing(_Machine(launcher, command, disk)) as machine:
        machine.launch()
        machine.train_in_session(0)

        tell(f"THE BUCKET GOES DOWN in the loop after step {machine.sessions()[0].finished}")
        _starve(machine, emulator)
        hung = False
        tell("the input has starved, and the bucket is back")
        try:
            resumed_at = machine.train_in_session(1, patience)
        except TimeoutError:
            tell(f"the job has hung for {patience} s, so it is killed and started again")
            hung = True
            machine.launch()
            resumed_at = machine.train_in_session(1)
        outage = Interruption(machine.sessions()[0].finished, resumed_at, hung)
        tell(f"it went on from step {resumed_at}")

        status = machine.stop(signal.SIGTERM, signal.SIGHUP)
        finished = machine.sessions()[1].finished
        tell(f"THE MACHINE SHUTS DOWN in the loop after step {finished}: exit status {status}")
        machine.close()
        after_shutdown = launcher.stock_view(model_dir)
        machine.launch()
        shutdown = Interruption(finished, machine.train_in_session(2), exit_status=status)
        tell(f"a new machine went on from step {shutdown.resumed_at}")

        status = machine.stop(signal.SIGKILL)
        finished = machine.sessions()[2].finished
        tell(f"THE MACHINE VANISHES, with its disk, in the loop after step {finished}")
        machine.launch(last_step=finished)
        exit_status = machine.jobs[-1].wait()
        loss = Interruption(finished, machine.sessions()[3].first, exit_status=status)
        tell(f"a new machine went on from step {loss.resumed_at}, and ended at {finished}")
    at_end, outputs = launcher.stock_view(model_dir), [job.output() for job in machine.jobs]
    return Story(outage, shutdown, loss, after_shutdown, at_end, finished, exit_status, outputs)


def _starve(machine, emulator):
    """Fails every request until TensorFlow has given up on a file, and training stands still."""
    first_seen = {}

    def has_starved():
        refused = sum(r.bucket == "data" and r.status == 503 for r in emulator.requests())
        now, loops = time.monotonic(), len(machine.sessions()[0].loops)
        return now - first_seen.setdefault(loops, now) > _STILL_SECONDS and refused > RETRIES

    emulator.set_faults(FaultPlan(Fault("error")))
    machine.wait_until(has_starved)
    emulator.set_faults(None)
