"""Takes the tiny T5 on a TPU VM through three interruptions, stock and with our gin file."""

import contextlib
import os
import sys
import time

from tests.entry_points import interruptions
from tests.entry_points.launcher import Launcher
from tests.entry_points.tiny_t5 import OURS

from . import report, scenario

PATIENCE = 20

INTRODUCTION = """\
A tiny real T5 runs with --tpu=local, as on a TPU VM. Only the TPU itself is pretend. It reads 40
text files from a bucket, an emulator on this machine, and its regular saves are far apart. Then:

  an outage    the bucket answers 503 to everything, until the input has starved
  a shutdown   SIGTERM and SIGHUP come together, and the next machine has a new disk
  a loss       the machine vanishes without notice

To keep this short, TensorFlow gives up on a request after about 10 s, not 200 s.
All of our settings are the defaults."""

ROWS = {
    "hung in the outage": lambda story: "yes" if story.outage.hung else "no",
    "steps redone for the outage": lambda story: story.outage.steps_redone,
    "  for the shutdown": lambda story: story.shutdown.steps_redone,
    "  for the loss": lambda story: story.loss.steps_redone,
    "exit status at the shutdown": lambda story: story.shutdown.exit_status,
    "step that the last machine began at": lambda story: story.loss.resumed_at,
}

NOTES = """\
Redone: steps of finished loops that were trained again. A machine that vanishes costs the steps
since the last commit. With our gin file, that is at most 10 minutes old."""


def tell_story(name, flags, scratch, logs):
    started, terminal = time.monotonic(), sys.stdout

    def tell(news):
        print(f"  {time.monotonic() - started:5.1f} s  {news}", file=terminal)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context((logs / f"{name}.log").open("w", encoding="utf-8"))
        stack.enter_context(contextlib.redirect_stdout(log))  # The launcher prints each job's log.
        emulator = stack.enter_context(scenario.fresh_bucket(scratch / name))
        launcher = Launcher(emulator, ["t5.models.mesh_transformer"], scratch, log)
        stack.callback(launcher.close)
        return interruptions.go_through(
            launcher, emulator, scenario.MODEL_DIR, flags, scratch / "disk", PATIENCE, tell
        )


def broken_promises(story):
    checks = {
        "hung in the outage": story.outage.hung,
        "redid finished steps": story.outage.steps_redone or story.shutdown.steps_redone,
        "did not exit with 143": story.shutdown.exit_status != 143,
        "went back past its last commit": story.loss.resumed_at < story.shutdown.resumed_at,
        "does not restore at its last step": story.at_end.latest_step != story.last_step,
    }
    return [complaint for complaint, broken in checks.items() if broken]


def run(scratch, logs):
    """Returns what went wrong in our run."""
    os.environ.update(scenario.SHORT_RETRIES, NO_GCE_CHECK="true", TF_NUM_INTEROP_THREADS="8")
    print(f"{INTRODUCTION}\n\nFull logs: {logs}\n\nStock TensorFlow")
    stock = tell_story("stock", [], scratch, logs)
    print("\nThe same, plus --gin_file=gin/staged_gcs.gin")
    ours = tell_story("staged", [OURS], scratch, logs)
    report.print_table({"stock": stock, "tfckpt-hooks": ours}, ROWS, NOTES)
    steps = ", ".join(map(str, ours.at_end.steps))
    print(f"Stock TensorFlow, without this package, read our checkpoints of steps {steps}.")
    return broken_promises(ours)
