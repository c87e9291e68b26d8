"""The report on real jobs, beside what the tests' own clocks saw."""

import signal
import time

import pytest
import tensorflow.compat.v1 as tf

from tests.training import processes
from tests.training.pod import model
from tests.training.pod.test_starved_input import without_read_ahead
from tests.training.support import (
    OUTAGE,
    Listener,
    estimator,
    eventually,
    heal_when,
    input_fn,
    needs_short_retries,
    train,
)
from tfckpt_hooks import WriterConflictError, open_run

pytestmark = pytest.mark.tensorflow
NEVER = 10**6


def report_on(model_dir):
    with open_run(model_dir) as run:
        found = run.report()
    print(found)
    assert found.kept + sum(found.lost.values()) + found.unknown == pytest.approx(found.wall)
    return found


def stories(found):
    return [(job.first_step, job.last_step, job.ending, job.cause) for job in found.jobs]


class Slow(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        time.sleep(0.1)


def test_calls_of_train_with_evaluation_between_them_and_then_a_rollback(folder):
    trainer = estimator(folder, every=5)
    train(trainer, Listener(), 10, hooks=[Slow()])
    began = time.monotonic()
    trainer.evaluate(input_fn, steps=10, hooks=[Slow()])
    evaluating = time.monotonic() - began
    train(trainer, Listener(), 20, hooks=[Slow()])
    train(trainer, Listener(), 20)  # With nothing to train, it is no job.

    found = report_on(folder)
    assert stories(found) == [(0, 10, "finished", None), (10, 20, "finished", None)]
    assert [step for _, step in found.commits] == [0, 5, 10, 15, 20]
    assert (
        found.kept >= 1.9
        and found.evaluating == pytest.approx(found.unknown)
        and found.unknown > 0.9 * evaluating
        and not found.notes
    )
    assert {kind for kind, lost in found.lost.items() if lost} == {"startup", "restore", "saving"}

    with open_run(folder) as run:
        run.plan_repair(5).apply()
    after = report_on(folder)
    assert after.lost["redone"] >= 1.4
    assert after.kept + after.lost["redone"] == pytest.approx(found.kept)


@needs_short_retries
@pytest.mark.tpu_vm
@pytest.mark.parametrize("starves", [True, pytest.param(False, marks=pytest.mark.full)])
def test_an_outage_costs_time_only_if_it_starves_the_input(tpu_vm, bucket_dir, emulator, starves):
    listener = Listener()

    def begin():
        listener.wait()
        emulator.set_faults(OUTAGE)
        ends = time.monotonic() + 6
        heal_when(emulator, lambda: time.monotonic() > ends)

    batches = without_read_ahead if starves else model.batches(0.1, source=model.from_one_file)
    hooks = [] if starves else [tf.train.SessionRunHook()]
    last = 50 if starves else 130
    model.train(tpu_vm(listener, loop=10, every=NEVER), last, {30: begin}, batches, hooks)
    found = report_on(bucket_dir)
    assert stories(found) == [(0, last, "finished", None)] and found.outages
    assert found.lost["outage"] > 4 if starves else found.lost["outage"] < 1


@pytest.mark.full
def test_a_step_that_stands_still_on_a_pod_is_a_hang(tpu, bucket_dir):
    batches, hooks = model.batches(0.1), [tf.train.SessionRunHook()]
    model.train(
        tpu(Listener(), loop=5, every=NEVER), 80, {40: lambda: time.sleep(20)}, batches, hooks
    )
    found = report_on(bucket_dir)
    assert found.lost["hung"] == pytest.approx(20, abs=2) and len(found.hangs) == 1
    assert "--hang-timeout" in found.advice.change


def test_a_job_that_is_taken_over_says_so(folder):
    def take_over():
        with open_run(folder) as run:
            eventually(lambda: run.status().committed_step == 2)
            run.plan_repair(0).apply(stop_job=True)

    with pytest.raises(WriterConflictError):
        train(estimator(folder), Listener(), NEVER, {4: take_over}, [Slow()])
    found = report_on(folder)
    assert (found.jobs[0].ending, found.jobs[0].cause) == ("failed", "taken_over")
    assert found.kept == 0 and found.lost["redone"] > 0.3


@pytest.mark.full
def test_it_agrees_with_a_count_from_outside_through_a_kill_a_lost_machine_and_a_shutdown(
    bucket_dir, tmp_path
):
    step_seconds, began = 0.1, time.monotonic()
    with processes.starting("tests.training.pod.job", bucket_dir, tmp_path) as start:
        for stage, last, number in [
            ("a", 170, signal.SIGKILL),
            ("a", 270, signal.SIGKILL),
            ("b", 350, signal.SIGTERM),
            ("b", 500, None),
        ]:
            settings = {"loop": 10, "every": 100, "step_seconds": step_seconds}
            job = start(500, addresses=[], staging_dir=str(tmp_path / stage), **settings)
            job.wait_for(f"trained {last}" if last == 500 else f"trained {last}\n")
            job.stop(number) if number else job.process.wait(90)
            time.sleep(3 if number else 0)
    wall, found = time.monotonic() - began, report_on(bucket_dir)
    print("outside:", wall, 500 * step_seconds / wall)
    assert [job.ending for job in found.jobs] == ["killed", "killed", "stopped", "finished"]
    assert [job.first_step for job in found.jobs][:3] == [0, 100, 200]
    assert found.goodput == pytest.approx(500 * step_seconds / wall, abs=0.02)
    assert found.lost["redone"] > 50 * step_seconds and found.lost["down"] > 3
