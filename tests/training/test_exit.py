"""A thread of ours that returns from TensorFlow during the exit does not change the status."""

import subprocess
import sys

import pytest

from tests.training.support import eventually
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow

_SLOW_EXIT = """
import atexit, ctypes, os, sys, threading, time, types
import tensorflow.compat.v1 as tf
from tests.training.support import Listener, estimator, train

class Slow:
    def __del__(self, write=os.write, sleep=time.sleep):
        write(1, b"tearing down\\n")
        sleep({seconds})

sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].slow = Slow()
atexit.register(print, "cleaned up", flush=True)
"""
_BUSY = """
began = threading.Event()

def left_behind():
    while True:
        tf.Session().close()
        began.set()

threading.Thread(target=left_behind, daemon=True).start()
began.wait()
libc = ctypes.CDLL(None)
libc.fdopen.restype = ctypes.c_void_p
libc.fputs(b"buffered", ctypes.c_void_p(libc.fdopen(1, b"w")))
"""
_SIGTERM = """
import signal
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.training.sigterm import SigtermHandler

with SigtermHandler(25, Clock(), lambda: None).installed():
    signal.raise_signal(signal.SIGTERM)
"""
_WRITE_HANGS = """
def fail():
    sys.stdin.readline()
    raise ZeroDivisionError

train(estimator(sys.argv[1]), Listener(route="direct", shutdown_grace=1), 4, {1: fail})
"""


@pytest.mark.every_stack
@pytest.mark.parametrize("status", [pytest.param(0, marks=pytest.mark.full), 7, 143])
def test_any_status_outlives_a_busy_thread(status):
    ending = _SIGTERM if status == 143 else f"sys.exit({status})"
    program = f"{_SLOW_EXIT.format(seconds=0.3)}Listener(){_BUSY}{ending}"
    command = [sys.executable, "-c", program]
    job = subprocess.run(command, capture_output=True, timeout=90)
    assert job.returncode == status, job.stderr
    assert job.stdout == b"cleaned up\ntearing down\nbuffered"


@pytest.mark.full
@pytest.mark.every_stack
def test_training_raises_while_a_hosts_write_hangs(emulator, bucket_dir):
    emulator.set_faults(FaultPlan(Fault("stall", client="tensorflow", name="parts/")))
    command = [sys.executable, "-c", _SLOW_EXIT.format(seconds=8) + _WRITE_HANGS, bucket_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        eventually(lambda: any(request.fault == "stall" for request in emulator.requests()))
        job.stdin.close()
        assert b"tearing down\n" in job.stdout
        emulator.set_faults(None)
        assert job.wait(90) == 1
