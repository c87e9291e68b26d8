"""Retention by rules, saves out of turn, and the run's status, with real training."""

import contextlib
import math
import sys
import threading
import time
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model as pod
from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    counter_model,
    estimator,
    eventually,
    stored_steps,
    train,
)
from tfckpt_hooks import CheckpointError, Retention, open_run
from tfckpt_hooks.training.spares import Spares

pytestmark = pytest.mark.tensorflow


class Crash(Exception):
    pass


def crash_after(listener):
    def crash():
        listener.wait()
        raise Crash("out of data")

    return crash


def test_the_union_is_kept_across_a_restart(folder):
    losses = {2: 5, 4: 1, 6: math.nan, 8: 7, 10: 9, 12: 2, 14: 0.5, 16: 8, 18: 8}

    def run_until(last):
        listener = Listener(retention=Retention(10, 2, "loss"), retire_grace=0)

        def score(step):
            return lambda: (listener.wait(), run.score(step, {"loss": losses[step]}))

        actions = {step + 1: score(step) for step in losses if step != 8}
        train(estimator(folder, keep=2), listener, last, actions)

    with open_run(folder) as run:
        run_until(12)
        assert stored_steps(folder) == [0, 2, 4, 8, 10, 12]
        run_until(20)
        assert {one.step: one.kept_for for one in run.checkpoints()} == {
            0: ("round",),
            4: ("best",),
            8: ("unscored",),
            10: ("round",),
            14: ("best",),
            18: ("recent",),
            20: ("latest", "round", "unscored"),
        }


def test_timed_and_requested_saves_shift_no_regular_one_even_across_a_restart(folder, log):
    listener = Listener(save_every="1s", retire_grace=0)
    late = lambda: (listener.wait(), time.sleep(1.05))  # noqa: E731
    actions = {2: late, 3: listener.request_save, 13: late, 14: crash_after(listener)}
    with pytest.raises(Crash):
        train(estimator(folder, every=10, keep=3), listener, 99, actions)
    assert {0, 2, 3, 10, 13} <= set(listener.steps("committed"))
    with open_run(folder) as run:
        status = run.status()
    assert (status.state, status.step, status.error) == ("failed", 13, "Crash: out of data")

    listener = Listener(retire_grace=0)
    train(estimator(folder, every=10, keep=3), listener, 25)
    assert listener.steps("committed") == [20, 25]
    assert stored_steps(folder) == [10, 20, 25]
    assert "failed. It had reached step 13" in log.text


@pytest.mark.oldest_stack
def test_on_a_pod_the_loops_fall_back_into_step(tpu, bucket_dir, monkeypatch):
    listener = Listener(max_loop_time=60)  # Its first loop is one step long.
    monkeypatch.setattr(Spares, "after_step", lambda *_: crash_after(listener)())
    with pytest.raises(Crash):
        pod.train(tpu(listener, loop=4, every=8), 99, {0: listener.request_save})
    monkeypatch.setattr(Spares, "after_step", lambda *_: None)
    assert pod.train(tpu(Listener(), loop=4, every=8), 18).ends == [4, 8, 12, 16, 18]
    if not tf.__version__.startswith("2.2."):  # Its saver hook notices each save a loop late.
        pod.assert_as_if_unbroken(bucket_dir, [0, 1, 8, 16, 18])


def test_a_running_job_shows_and_saves_for_another_machine(tpu, bucket_dir, tmp_path):
    listener, seen = Listener(), {}

    def from_elsewhere():
        with open_run(bucket_dir, staging_dir=tmp_path) as run:
            eventually(lambda: listener.status().committed_step == 0)
            seen["saved"], seen["status"] = run.request_save(wait=True), run.status()
            seen["obstacle"] = run.plan_prune(keep_last=1).obstacle

    class StopWhenDone(tf.train.SessionRunHook):
        def after_run(self, context, values):
            if not other.is_alive():
                context.request_stop()

    other = threading.Thread(target=from_elsewhere)
    other.start()
    model = tpu(listener, every=10**6, host_call=None)
    pod.train(model, 10**6, input_fn=pod.batches(0.05), hooks=[StopWhenDone()])
    assert stored_steps(bucket_dir)[1] == seen["saved"] == seen["status"].committed_step
    assert (seen["status"].state, seen["status"].ok) == ("running", True)
    assert "is saving to this run" in seen["obstacle"]
    with open_run(bucket_dir, staging_dir=tmp_path) as run:
        assert (run.status().state, run.status().steps_at_risk) == ("finished", 0)
        with pytest.raises(CheckpointError, match="its state is finished"):
            run.request_save()


def keeping_the_best(**settings):
    listener = Listener(save_every="1s", retention=Retention(None, 1, "loss"), **settings)
    return listener, lambda: (listener.wait(), time.sleep(1.05))


@pytest.mark.parametrize("finished_by", ["restart", "push"])
def test_finishing_a_dead_jobs_stage_spares_a_best_that_was_timed(
    bucket_dir, emulator, finished_by
):
    listener, late = keeping_the_best(shutdown_grace=1)

    def score(step, loss):
        listener.wait()
        run.score(step, {"loss": loss})

    def crash():
        eventually(lambda: 4 in listener.steps("staged"))
        raise Crash

    actions = {
        2: late,
        3: lambda: (score(2, 0.1), late()),
        4: lambda: (score(3, 5), emulator.set_faults(OUTAGE), listener.request_save()),
        5: crash,
    }
    with open_run(bucket_dir) as run:
        with pytest.raises(Crash):
            train(estimator(bucket_dir, every=100, keep=5), listener, 99, actions)
        emulator.set_faults(None)
        if finished_by == "push":
            run.push(run.stage().folder)
        train(estimator(bucket_dir, every=100, keep=5), keeping_the_best()[0], 6)
        assert [(c.step, c.retiring) for c in run.checkpoints() if "best" in c.kept_for] == [
            (2, False)
        ]


def test_a_timed_checkpoint_that_is_scored_best_while_it_retires_stays(folder, log):
    listener, late = keeping_the_best()

    def score():
        listener.wait()
        assert [one.step for one in run.checkpoints() if one.retiring] == [2]
        run.score(2, {"loss": 0.1})
        run.score(4, {"loss": 5})

    with open_run(folder) as run:
        train(estimator(folder, every=10, keep=2), listener, 12, {2: late, 4: late, 5: score})
        train(estimator(folder, every=10, keep=2), keeping_the_best(retire_grace=0)[0], 13)
        assert [one.step for one in run.checkpoints() if "best" in one.kept_for] == [2]
    assert "may delete them" not in log.text
    train(estimator(folder, every=10, keep=2), Listener(retention=Retention()), 14)
    assert "The last job kept the best checkpoints by 'loss'" in log.text


def test_the_step_at_which_the_input_ends_is_kept_though_its_save_was_timed(folder):
    def model_fn(features, labels, mode, params):
        with tf.control_dependencies([features]):
            return counter_model()(features, labels, mode, params)

    for last in (3, 6):
        listener, late = keeping_the_best(retire_grace=0)
        batches = lambda: tf.data.Dataset.from_tensors((0.0, 0.0)).repeat(3)  # noqa: E731
        model = estimator(folder, model_fn, every=100)
        model.train(batches, [Script({last: late})], saving_listeners=[listener])
    assert {3, 6} <= set(stored_steps(folder))


def test_a_job_that_was_pruned_while_it_was_silent_lists_only_what_is_left(folder, tmp_path):
    listener = Listener(staging_dir=tmp_path / "elsewhere")

    def prune():
        listener.wait()
        with open_run(folder) as run:
            while run.checkpoints()[0].step == 0:
                Path(folder, ".tfckpt/status").unlink(missing_ok=True)
                with contextlib.suppress(CheckpointError):  # A heartbeat came in between.
                    run.plan_prune(keep_last=1).apply()

    train(estimator(folder, keep=None), listener, 10, {8: prune})
    listed = tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    assert [int(path.rpartition("-")[2]) for path in listed] == stored_steps(folder) == [6, 8, 10]


@pytest.mark.parametrize(("code", "state"), [("bad data", "failed"), (0, "stopped")])
def test_an_exit_is_a_failure_by_its_code(folder, code, state):
    with pytest.raises(SystemExit):
        train(estimator(folder), Listener(), 9, {3: lambda: sys.exit(code)})
    with open_run(folder) as run:
        assert run.status().state == state
