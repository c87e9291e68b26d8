"""usage: fake_job.py DIR LOG ACTS...

Stands for a job in the folder DIR. Its Nth start does the Nth of ACTS, or the last, which is Python
that calls the functions below. It notes each start and signal in LOG.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

folder, log, *acts = sys.argv[1:]


def note(*words):
    with open(log, "a") as file:
        print(*words, file=file)


def write(name, text):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def own(pid=None):
    record = {"format": 1, "run_id": "r", "writer": "w", "host": "vm", "pid": pid or os.getpid()}
    write(".tfckpt/owner", json.dumps(record))


def beat(state="running", **fields):
    own()
    record = {"format": 1, "state": state, "host": "vm", "pid": os.getpid(), "time": 0, "step": 1}
    record.update(committed_step=None, pending_steps=[], steps_at_risk=0, error=None)
    write(".tfckpt/status", json.dumps({**record, "retention": None, **fields}))


def commit(step):
    write(f"model.ckpt-{step}.index", "")
    write("checkpoint", f'model_checkpoint_path: "model.ckpt-{step}"\n')


def wait(then=None):
    """Notes each signal. After the first it calls `then`, or goes on waiting."""
    heard = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    note("waiting", os.getpid())
    give_up = time.monotonic() + 120
    while time.monotonic() < give_up:
        if came := signal.sigtimedwait(heard, 1):
            note(signal.Signals(came.si_signo).name)
            while then and (came := signal.sigtimedwait(heard, 0.3)):
                note(signal.Signals(came.si_signo).name)
            if then:
                then()


def spawn(act, **options):
    """Starts another process, and returns once that waits."""
    waiting = Path(log).read_text().count("waiting")
    subprocess.Popen([sys.executable, "-S", __file__, folder, log, f"{act} # child"], **options)
    while Path(log).read_text().count("waiting") == waiting:
        time.sleep(0.01)


exit = os._exit
if not acts[0].endswith("# child"):
    note("start")
exec(acts[min(Path(log).read_text().count("start"), len(acts)) - 1])
