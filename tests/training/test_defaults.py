"""What a job does about lost machines and small disks when nothing is set."""

import errno
import time

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model as pod
from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    heal_when,
    input_fn,
    train,
)
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def slow_steps(monkeypatch):
    """Gives actions under which each of the first steps takes a minute of the job's time."""
    ahead = [0]
    monkeypatch.setattr(Clock, "monotonic", lambda self: time.monotonic() + ahead[0])
    # A minute that passes during a wait for the folder's lock would look like an outage.
    monkeypatch.setattr("tfckpt_hooks.storage.folder._LOCK_WAIT", 3600.0)

    def pass_a_minute(listener):
        listener.wait()
        ahead[0] += 60

    return lambda listener: dict.fromkeys(range(1, 30), lambda: pass_a_minute(listener))


def test_a_checkpoint_is_committed_every_ten_minutes_and_none_is_left_over(folder, slow_steps):
    listener = Listener()
    train(estimator(folder, every=1000), listener, 25, slow_steps(listener))
    committed = listener.steps("committed")
    assert all(5 <= later - earlier < 10 for earlier, later in zip(committed, committed[1:-1]))
    assert committed[-2] > 15
    assert_exact(folder, [0, 25])


class Counting(tf.train.CheckpointSaverListener):
    def __init__(self):
        self.steps = []

    def after_save(self, session, step):
        self.steps.append(step)


@pytest.mark.parametrize(("setting", "is_on"), [("auto", False), ("10m", True), (None, False)])
def test_a_users_listener_is_called_more_often_only_by_choice(
    folder, slow_steps, log, setting, is_on
):
    listener, theirs = Listener(save_every=setting), Counting()
    hooks = [Script(slow_steps(listener))]
    estimator(folder, every=1000).train(input_fn, hooks, None, 15, [theirs, listener])
    assert (theirs.steps != [0, 15]) == is_on
    assert log.text.count("is off, since more saves would call Counting") == (setting == "auto")


def test_train_and_evaluate_evaluates_as_often_as_with_stock(folder, slow_steps, log):
    trainer = estimator(folder, every=1000)
    listener = attach(trainer, Listener())
    tf.estimator.train_and_evaluate(
        trainer,
        tf.estimator.TrainSpec(input_fn, 15, [Script(slow_steps(listener))]),
        tf.estimator.EvalSpec(input_fn, steps=1, throttle_secs=0),
    )
    assert listener.steps("committed") == [0, 15]
    assert log.text.count("would call train_and_evaluate more often") == 1


@pytest.fixture
def small_disk(monkeypatch):
    """It has 2 MB free, which is less than the tenth that the stage leaves alone."""
    monkeypatch.setattr(Disk, "space", lambda self, path: (2 * 10**6, 10**9))


@pytest.mark.parametrize(
    "place",
    [pytest.param("tpu_vm", marks=pytest.mark.tpu_vm), pytest.param("tpu", marks=pytest.mark.full)],
)
def test_without_room_in_the_stage_the_hosts_save_by_themselves_through_an_outage(
    request, place, small_disk, bucket_dir, emulator, log
):
    listener = Listener()

    def outage():
        listener.wait()
        emulator.set_faults(OUTAGE)
        heal_when(emulator, lambda: listener.status().retries > 20 and loops.ends[-1] >= 6)

    tpu, loops = request.getfixturevalue(place)(listener, size=10**6), pod.Loops({2: outage})
    hooks = [loops, tf.data.experimental.CheckpointInputPipelineHook(tpu)]
    pod.train(tpu, 12, hooks=hooks)
    assert loops.starts_of_sessions == [0]
    assert "That gives up the stage's help in an outage" in log.text
    assert "Gathering" not in log.text
    pod.assert_as_if_unbroken(bucket_dir, [0, 4, 8, 12])


def test_if_the_hosts_may_not_write_either_the_error_names_both(small_disk, bucket_dir, emulator):
    emulator.set_faults(FaultPlan(Fault("error", status=403, client="tensorflow", name="parts/")))
    with pytest.raises(CheckpointError, match=r"objectUser.*The stage has no room"):
        train(estimator(bucket_dir, counter_model(10**6)), Listener(), 4)


def test_a_route_that_needs_the_room_is_refused_with_the_one_that_does_not(small_disk, bucket_dir):
    with pytest.raises(CheckpointError, match='Or set route="direct"'):
        train(estimator(bucket_dir, counter_model(10**6)), Listener(route="local"), 4)


def test_a_hangup_keeps_the_spare_though_a_hook_fails_to_print(folder, monkeypatch):
    class Printing(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 3:
                listener._trainer.job._sigterm.requested = True
                raise OSError(errno.EIO, "the terminal has gone")

    monkeypatch.setattr("tfckpt_hooks.training.sigterm.SigtermHandler._install", lambda self: None)
    monkeypatch.setattr("tfckpt_hooks.training.sigterm.prepare_exit", lambda *_: None)
    listener = Listener()
    with pytest.raises(SystemExit, match="143"):
        train(estimator(folder, every=1000), listener, 9, {1: listener.wait}, [Printing()])
    assert_exact(folder, [0, 2])
