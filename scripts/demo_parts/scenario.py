"""Trains the tiny T5 against a fresh emulator, and takes the bucket down on the way."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.entry_points.tiny_t5 import data_in_bucket
from tests.training.pod import data
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

from .measures import Run

ROOT = Path(__file__).resolve().parents[2]
MODEL_DIR = "gs://bucket/t5"

TRAIN_STEPS = 2000
SAVE_EVERY = 400
OUTAGE_SAVE = 800
OUTAGE_LEAD_STEPS = 100
OUTAGE_SECONDS = 20
GIVE_UP_SECONDS = 600

# By default TensorFlow retries for about 200 s, which would need an outage of minutes.
SHORT_RETRIES = {
    "GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": "10000",
    "GCS_RETRY_CONFIG_MAX_DELAY_TIME_US": "100000",
}

T5 = [
    "-m",
    "t5.models.mesh_transformer_main",
    f"--model_dir={MODEL_DIR}",
    "--module_import=examples.tiny_t5.tiny_task",
    "--gin_file=examples/tiny_t5/tiny.gin",
    *data_in_bucket(streamed=False),
    f"--gin_param=utils.run.train_steps={TRAIN_STEPS}",
    f"--gin_param=utils.run.save_checkpoints_steps={SAVE_EVERY}",
]

# The lines of the log that tell the story, and how to tell them.
NEWS = {
    r"Saving checkpoints for (\d+)": r"saving step \1",
    r"step \d+ (staged|committed)": r"\g<0>",
    r"An error was raised": "TensorFlow gives up on its session and starts another",
    r"Restoring parameters from \S+-(\d+)": r"back to step \1",
}


def news_in(line):
    for pattern, telling in NEWS.items():
        match = re.search(pattern, line)
        if match:
            return match.expand(telling)
    return None


@contextlib.contextmanager
def fresh_bucket(folder):
    # The limit of one change a second per name would add seconds of 429s to every stock save.
    # Without it the outage is the only fault.
    with Emulator(folder, name_interval=0) as emulator:
        data.upload(emulator)
        yield emulator


def start_python(emulator, arguments, **options):
    return subprocess.Popen(
        emulator.command([sys.executable, *arguments]),
        cwd=ROOT,
        env={**os.environ, **emulator.environment(), **SHORT_RETRIES},
        stdout=subprocess.PIPE,
        errors="replace",
        **options,
    )


def checkpoints(emulator):
    """Maps each step in the bucket to its .index. An outage does not hinder this."""
    names = emulator.names(f"{MODEL_DIR}/model.ckpt-")
    steps = re.findall(r"-(\d+)\.index$", "\n".join(names), re.MULTILINE)
    return {int(step): emulator.read(f"{MODEL_DIR}/model.ckpt-{step}.index") for step in steps}


def train_through_outage(emulator, flags, log):
    run = Run(TRAIN_STEPS, set(range(0, TRAIN_STEPS + 1, SAVE_EVERY)))
    started = time.monotonic()
    outage_begun = False
    last_news = None

    def tell(news):
        print(f"  {time.monotonic() - started:5.1f} s  {news}")

    process = start_python(emulator, [*T5, *flags], stderr=subprocess.STDOUT)
    watchdog = threading.Timer(GIVE_UP_SECONDS, process.kill)
    watchdog.start()
    try:
        for line in process.stdout:
            run.read(line, time.monotonic())
            log.write(line)
            news = news_in(line)
            if news and news != last_news:  # TensorFlow logs most lines twice.
                last_news = news
                tell(news)
            if not outage_begun and run.steps_run >= OUTAGE_SAVE - OUTAGE_LEAD_STEPS:
                outage_begun = True
                emulator.set_faults(FaultPlan(Fault("error", seconds=OUTAGE_SECONDS)))
                run.bucket_before_outage = checkpoints(emulator)
                tell(f"THE BUCKET GOES DOWN for {OUTAGE_SECONDS} s")
        run.exit_status = process.wait()
        run.exit_time = time.monotonic()
    finally:
        watchdog.cancel()
        process.kill()
    tell(f"exit status {run.exit_status}")

    run.bucket_at_end = checkpoints(emulator)
    run.refused_requests = sum(request.status == 503 for request in emulator.requests())
    return run


def restore_with_stock_tensorflow(emulator, log):
    """Returns the step that a process without our package restores, or None."""
    emulator.set_faults(None)  # A run that failed may have ended inside the outage.
    script = str(Path(__file__).with_name("restore.py"))
    process = start_python(emulator, [script, MODEL_DIR], stderr=log)
    output, _ = process.communicate()
    return int(output) if process.returncode == 0 else None
