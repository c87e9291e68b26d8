import collections
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.runs import shard_name
from tfckpt_hooks.testing import Fault, FaultPlan


def test_publishes_every_step_and_the_config(tfckpt, source, place):
    source.add_run(*range(7), basename="net").write("operative_config.gin", b"a.b = 1")
    source.add_steps(6, basename="input.ckpt")
    before = source.contents()
    assert tfckpt("push", source, place, "--json").json["published"] == [*range(7)]
    assert source.contents() == before
    pushed = place.contents()
    wanted = {name for name in before if name.startswith(("net", "operative", "input"))}
    assert {name: pushed[name] for name in wanted} == {name: before[name] for name in wanted}
    assert set(pushed) - wanted <= {
        "checkpoint",
        "checkpoint_input",
        ".tfckpt/owner",
        ".tfckpt/lock",
    }
    assert place.state().paths == tuple(f"net-{step}" for step in range(7))
    assert tfckpt("push", source, place, "--json").json["present"] == [*range(7)]
    assert place.contents() == pushed


def test_an_older_step_leaves_the_latest_and_its_config(tfckpt, source, place):
    place.add_run(5).write("operative_config.gin", b"of step 5")
    source.add_run(1, 9).write("operative_config.gin", b"of step 9")
    assert tfckpt("push", source, place, "--step", 1).status == 0
    assert place.state()[:2] == ("model.ckpt-5", ("model.ckpt-1", "model.ckpt-5"))
    assert place.read("operative_config.gin") == b"of step 5"
    assert tfckpt("push", source, place).status == 0
    assert place.state().latest == "model.ckpt-9"
    assert place.read("operative_config.gin") == b"of step 9"
    assert b"of step 5" in place.contents().values()


def test_replaces_a_damaged_step(tfckpt, source, place):
    place.add_run(1, 2).flip(shard_name(2))
    assert tfckpt("push", source.add_run(1, 2), place, "--json").json["published"] == [2]
    assert tfckpt("verify", place, "--deep").status == 0


def test_does_not_move_the_state_file_back_from_a_lost_step(tfckpt, source, folder):
    folder.set_state("model.ckpt-9")
    result = tfckpt("push", source.add_run(1), folder)
    assert (result.status, folder.state().latest, folder.steps()) == (1, "model.ckpt-9", [1])
    assert "tfckpt repair" in result.err
    assert tfckpt("push", source, folder).status == 1


def test_finishes_a_push_that_died_before_the_state_file(tfckpt, source, folder):
    folder.add_steps(1, 2)
    assert tfckpt("push", source.add_run(1, 2), folder).status == 0
    assert folder.state().latest == "model.ckpt-2"


REFUSALS = {
    "is not whole": lambda source, run: source.flip(shard_name(3)),
    "has a different step 2": lambda source, run: run.add_run(2, seed=1),
    "asks for a rollback": lambda source, run: run.add_run(0, 1).set_state(
        "model.ckpt-0", "model.ckpt-0", "model.ckpt-1"
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_changes_nothing(tfckpt, source, folder, words):
    REFUSALS[words](source.add_run(2, 3), folder)
    before = folder.contents()
    result = tfckpt("push", source, folder)
    assert result.status in (1, 2)
    assert words in result.err
    assert folder.contents() == before


def test_wrong_calls(tfckpt, source, folder):
    before = source.add_run(1).contents()
    for call in [
        (source, source),
        (source, source.path / "inner"),
        (folder, source),
        ("gs://bucket/run", folder),
        (source, folder.path / "a[1]"),
    ]:
        assert tfckpt("push", *call).status == 2
    assert (source.contents(), folder.path.exists()) == (before, False)


def test_rides_out_errors_and_lost_replies(tfckpt, source, bucket):
    faults = Fault("lose_reply", operations=["compose"], times=2), Fault("error", rate=0.15)
    bucket.emulator.set_faults(FaultPlan(*faults))
    result = tfckpt("push", source.add_run(1), bucket)
    assert result.status == 0
    assert "Retrying" in result.err
    bucket.emulator.set_faults(None)
    assert tfckpt("verify", bucket).status == 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_goes_on_after_a_signal_without_sending_parts_again(tfckpt, source, bucket, ending):
    source.add_run(2, size=4 * 2**20)
    bucket.add_run(1)
    emulator = bucket.emulator
    emulator.set_faults(FaultPlan(Fault("stall", operations=["write"], name="/parts/", after=4)))
    command = [sys.executable, "-m", "tfckpt_hooks.cli", "push", str(source), str(bucket)]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
    ) as process:
        while len(sent := emulator.names(f"{bucket}/.tfckpt/parts/")) < 4:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(ending)
        errors = process.stderr.read()
    assert process.returncode == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    assert "Traceback" not in errors
    emulator.set_faults(None)
    assert (tfckpt("verify", bucket).status, bucket.steps()) == (0, [1])

    assert tfckpt("push", source, bucket).status == 0
    writes = collections.Counter(r.name for r in emulator.requests() if r.operation == "write")
    assert [writes[name] for name in sent] == [1] * 4
    assert (tfckpt("verify", bucket, "--deep").status, bucket.steps()) == (0, [1, 2])
    assert not emulator.names(f"{bucket}/.tfckpt/parts/")
