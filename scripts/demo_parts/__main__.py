"""Trains a small real T5 through the same bucket outage twice, stock and with our gin file."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import report, scenario, tpu_vm

LOGS = scenario.ROOT / "build" / "demo"

INTRODUCTION = f"""\
A tiny real T5 trains for {scenario.TRAIN_STEPS} steps and saves every {scenario.SAVE_EVERY} to \
{scenario.MODEL_DIR}, an emulator on this
machine. Just before the save at step {scenario.OUTAGE_SAVE} the bucket answers 503 to everything \
for {scenario.OUTAGE_SECONDS} s.
The data is in the bucket too. It is small, and read whole as each session starts.

To keep this short, retry delays are shortened. In both runs TensorFlow gives up on a request
within seconds (GCS_RETRY_CONFIG_*); by default it takes an outage of about 200 s to fail a save.
Our writer waits at most 5 s between attempts (RetryPolicy.max_delay), not 60 s.

Full logs: {LOGS}"""


def train(name, emulator, flags):
    path = LOGS / f"{name}.log"
    with path.open("w", encoding="utf-8") as log:
        run = scenario.train_through_outage(emulator, flags, log)
    if not run.refused_requests or scenario.OUTAGE_SAVE in run.bucket_before_outage:
        sys.exit(f"The {name} run did not meet the outage at the planned save: see {path}")
    return run


def broken_promises(run, restored_step):
    checks = {
        f"ended with exit status {run.exit_status}": run.exit_status != 0,
        "redid steps": run.steps_redone > 0,
        "lost checkpoints": bool(run.lost),
        "does not restore at its last step": restored_step != run.planned_steps,
    }
    return [complaint for complaint, broken in checks.items() if broken]


def through_an_outage(scratch):
    """Returns what went wrong in our run."""
    print(INTRODUCTION)
    our_flags = ["--gin_file=gin/staged_gcs.gin", "--gin_param=RetryPolicy.max_delay=5"]

    print("\nStock TensorFlow")
    with scenario.fresh_bucket(scratch / "stock") as emulator:
        stock = train("stock", emulator, [])

    print("\nThe same, plus", *our_flags)
    # A stage of its own, so that an interrupted demo leaves nothing for the next to recover.
    stage = f"--gin_param=StagedCheckpointListener.staging_dir={str(scratch / 'stage')!r}"
    with scenario.fresh_bucket(scratch / "staged") as emulator:
        ours = train("staged", emulator, [*our_flags, stage])
        report.print_table({"stock": stock, "tfckpt-hooks": ours})
        with (LOGS / "restore.log").open("w") as log:
            step = scenario.restore_with_stock_tensorflow(emulator, log)

    if step is not None:
        print(f"Stock TensorFlow, without this package, restored our checkpoint of step {step}.")
    return broken_promises(ours, step)


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "--pod",
        action="store_true",
        help="as on a TPU VM, through an outage, a shutdown and the loss of its machine",
    )
    pod = parser.parse_args().pod
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tfckpt-demo-") as folder:
        complaints = tpu_vm.run(Path(folder), LOGS) if pod else through_an_outage(Path(folder))
    if complaints:
        sys.exit(f"FAILED: our run {', '.join(complaints)}. See {LOGS}")


if __name__ == "__main__":
    main()
