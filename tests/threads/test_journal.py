"""The real journal and report on runs in virtual time."""

import contextlib
import random
import subprocess
import sys

import pytest

from tests.publish.rig.scheduler import EPOCH, Scheduler
from tests.threads.journalled import PretendedRun
from tfckpt_hooks.formats import names


@pytest.fixture
def clock():
    with contextlib.closing(Scheduler(poll=5)) as scheduler:
        yield scheduler


def weather(run, rng, kinds):
    for kind in kinds:
        run.train(rng.uniform(100, 250))
        if "outage" in kind:
            run.outage(rng.uniform(20, 90), starves=kind == "starving outage")
            continue
        if kind == "shutdown":
            run.end("stopped", "signal")
        else:
            run.spend("hung", 120 if kind == "hang" else 0)
            run.kill(loses_machine=kind == "lost machine")
        run.spend("down", rng.uniform(1, 60))
        run.launch()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 30))]
)
def test_the_report_agrees_with_what_happened(clock, seed):
    rng = random.Random(seed)
    run = PretendedRun(clock, loop=rng.choice([5, 40, 200]))
    kinds = ["outage", "starving outage", "shutdown", "kill", "hang", "lost machine"] * 2
    run.launch()
    weather(run, rng, rng.sample(kinds, len(kinds)))
    run.train(60)
    run.end("finished")
    wall, found = clock.time() - EPOCH, run.report()

    assert found.wall == pytest.approx(wall, abs=0.1)
    assert found.goodput == pytest.approx(run.step / 10 / wall, abs=0.002)
    truth = {**run.truth, "redone": (run.trained - run.step) / 10}
    assert dict(found.lost) == pytest.approx(truth, abs=0.02 * wall)
    assert found.unknown < 0.02 * wall
    endings = sorted(job.ending for job in found.jobs)
    assert endings == ["finished"] + ["killed"] * 6 + ["stopped"] * 2
    assert (len(found.outages), len(found.hangs), found.notes) == (4, 2, ())


def test_the_next_job_on_the_machine_tells_of_an_outage_that_the_last_did_not_outlive(clock):
    run = PretendedRun(clock)
    run.launch()
    run.train(120)
    run.down_until = clock.time() + 601
    run.spend("outage", 600)
    run.kill()
    run.launch()
    run.train(60)
    run.end("finished")
    assert run.report().lost["outage"] == pytest.approx(600, abs=5)


def test_the_end_of_a_job_does_not_wait_out_an_outage(clock):
    run = PretendedRun(clock)
    run.launch()
    run.down_until = clock.time() + 1000
    run.train(20)
    began = clock.time()
    run.end("finished")
    assert clock.time() - began < 1 and run.job.health.retries == 0


def test_a_running_job_keeps_its_steps_until_it_falls_silent(clock):
    run = PretendedRun(clock)
    run.launch()
    run.train(100)
    running = run.report()
    run.kill(loses_machine=True)
    clock.sleep(130)
    dead = run.report()
    assert (running.jobs[0].ending, running.lost["redone"]) == ("running", 0)
    assert (dead.jobs[0].ending, dead.kept) == ("killed", pytest.approx(60))


def test_a_wiped_run_gets_no_journal_back(clock):
    run = PretendedRun(clock, save_every=10**6)
    run.launch()
    for name in run.bucket.names():
        run.bucket.remove(name)
    run.train(60)
    assert run.bucket.names() == []


def test_the_journal_grows_with_time_and_not_with_steps_or_saves(clock):
    run = PretendedRun(clock, loop=5, save_every=5)
    run.launch()
    run.train(1800)
    run.end("finished")
    (name,) = run.bucket.names(names.JOURNAL)
    assert run.bucket.data[name].count(b"\n") < 200 and not run.bucket.names(names.TEMP)
    assert run.report().lost["saving"] == pytest.approx(run.truth["saving"], rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's age")
def test_only_a_processs_first_job_counts_from_its_launch():
    program = """import time; time.sleep(0.3)
from tfckpt_hooks.runtime.own_process import Process
process = Process()
assert 0.3 < process.startup_seconds()
process.has_trained = True
assert process.startup_seconds() == 0"""
    subprocess.run([sys.executable, "-c", program], check=True)
