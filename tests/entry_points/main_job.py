"""The job that this package exists for: T5's own program, through a total outage of its bucket."""

import subprocess
import sys

from tests.entry_points.launcher import environment_for
from tests.entry_points.tiny_t5 import (
    TINY,
    bind,
    our_traces,
    steps_committed,
    steps_trained,
    t5,
    until,
)
from tfckpt_hooks.testing import Fault, FaultPlan

SAVES = [0, 100, 200, 300, 400]


def train_through_outage(emulator, model_dir, gin_flag, cwd, python=sys.executable):
    """The bucket is down from the first step until the last is staged. Returns the output."""
    flags = [
        until(SAVES[-1]),
        bind("utils.run.save_checkpoints_steps", SAVES[1]),
        bind("RetryPolicy.max_delay", "0.5s"),
        bind("RateLimit.bytes_per_second", "200 MB/s"),
        bind("StagedCheckpointListener.staging_dir", str(cwd / "stage")),
    ]
    # Until the outage begins, so that no save slips through however slowly the output is read.
    emulator.set_faults(FaultPlan(Fault("error", name=r"ckpt-[1-9]")))
    lines, down = [], False
    with subprocess.Popen(
        emulator.command([str(python), *t5(model_dir, TINY, gin_flag, *flags)]),
        cwd=cwd,
        env=environment_for(emulator),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout:
                print(line, end="")
                lines.append(line)
                if steps_trained(line) and not down:
                    down = True
                    emulator.set_faults(FaultPlan(Fault("error")))
                if f"step {SAVES[-1]} staged" in line:
                    assert not emulator.names(f"{model_dir}/model.ckpt-{SAVES[1]}")
                    emulator.set_faults(None)
            assert process.wait() == 0
        finally:
            process.kill()
    return "".join(lines)


def assert_nothing_was_lost(output, emulator, launcher, model_dir):
    assert any(request.status == 503 for request in emulator.requests())
    assert steps_trained(output) == SAVES[-1]
    assert sorted(steps_committed(output)) == SAVES

    run = launcher.stock_view(model_dir)
    assert run.steps == SAVES
    assert run.latest_step == SAVES[-1]
    assert len(set(run.weights.values())) == len(SAVES)
    # One in about 100 steps: in mesh's graph the hook's reading races with the increment.
    assert len(run.loss_steps) >= 4
    assert run.has_graph_event
    assert emulator.read(f"{model_dir}/graph.pbtxt").startswith(b"node {")

    operative_config = emulator.read(f"{model_dir}/operative_config.gin")
    assert b"run.train_steps = %d" % SAVES[-1] in operative_config
    assert our_traces(operative_config) == []
