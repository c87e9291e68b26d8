"""SIGTERM and SIGHUP as a shutdown sends them, to a process that needs no TensorFlow."""

import signal
import subprocess
import sys
import time

import pytest

_PROGRAM = """
import atexit, logging, signal, sys, time
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.training.sigterm import SigtermHandler

logging.basicConfig(stream=sys.stdout, format="%(message)s")
{before}
atexit.register(time.sleep, 0.3)
handler = SigtermHandler(25, Clock(), lambda: None, _describe_stakes=lambda: " Much is at risk.")
try:
    with handler.installed():
        print("training", flush=True)
        while not handler.requested:
            time.sleep(0.01)
        time.sleep(0.3)
        print("saved", flush=True)
finally:
    time.sleep(0.3)
"""
TERM, HUP = signal.SIGTERM, signal.SIGHUP
DEFAULT = "signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # The tests may run under nohup.


def start(before=DEFAULT):
    command = [sys.executable, "-u", "-c", _PROGRAM.format(before=before)]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert job.stdout.readline() == "training\n"
    return job


@pytest.mark.parametrize("signals", [[HUP], [TERM], [TERM, HUP]])
def test_however_many_come_there_is_one_orderly_exit(signals):
    job = start()
    while job.poll() is None:
        for number in signals:
            job.send_signal(number)
        time.sleep(0.005)
    first, *rest = job.communicate()[0].splitlines()
    assert first.endswith("saving at the next step, and exiting within 25 s. Much is at risk.")
    assert (rest, job.returncode) == (["saved"], 143)


@pytest.mark.parametrize(
    ("handler", "heard"), [("signal.SIG_IGN", []), ("lambda *_: print('theirs')", ["theirs"])]
)
def test_a_sighup_that_is_ignored_or_handled_is_left_alone(handler, heard):
    job = start(f"signal.signal(signal.SIGHUP, {handler})")
    job.send_signal(HUP)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(1)
    job.send_signal(TERM)
    *before, ours, _ = job.communicate()[0].splitlines()
    assert (before, ours.partition(":")[0], job.returncode) == (heard, "SIGTERM", 143)
