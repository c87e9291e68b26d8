"""Outages that take the training data away, with regular saves far apart."""

import time

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    eventually,
    heal_when,
    needs_short_retries,
    train,
)
from tfckpt_hooks import attach
from tfckpt_hooks.policy.schedule import SpareBudget
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.training.snapshot.input_pipeline import InputPipeline

pytestmark = [pytest.mark.tensorflow, needs_short_retries]

NEVER = 10**6
NO_INPUT_HOOK = [tf.train.SessionRunHook()]
FROM_THE_BUCKET = model.batches(source=model.from_many_files)


def outage(emulator, listener, log, plan=OUTAGE):
    """Returns an action that takes the bucket down until the input has failed."""

    def begin():
        listener.wait()
        emulator.set_faults(plan)
        heal_when(emulator, lambda: "has died" in log.text or "input has failed" in log.text)

    return begin


def without_read_ahead(params):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return FROM_THE_BUCKET(params).with_options(options)


@pytest.fixture(params=[pytest.param("tpu_vm", marks=pytest.mark.tpu_vm), "tpu"])
def either_tpu(request):
    return request.getfixturevalue(request.param)


def test_with_the_inputs_state_no_finished_loop_is_redone_and_the_data_goes_on(
    either_tpu, bucket_dir, emulator, log
):
    listener = Listener()
    tpu = either_tpu(listener, loop=10, every=NEVER)
    loops = model.train(tpu, 50, {30: outage(emulator, listener, log)}, without_read_ahead)
    assert (loops.starts_of_sessions, loops.ends) == ([0, 30], [10, 20, 30, 40, 50])
    model.assert_as_if_unbroken(bucket_dir, [0, 50])
    assert "from the beginning" not in log.text


@pytest.mark.tpu_vm
def test_nor_is_one_with_slow_spares_and_a_listener(tpu_vm, bucket_dir, emulator, log, monkeypatch):
    class Notifier(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            heard.append(step)

    monkeypatch.setattr(SpareBudget, "is_due", lambda *_: False)
    listener, heard = Listener(), []
    tpu, actions = tpu_vm(listener, loop=10, every=NEVER), {30: outage(emulator, listener, log)}
    loops = model.train(tpu, 40, actions, without_read_ahead, saving_listeners=[Notifier()])
    assert (loops.starts_of_sessions, set(heard) <= {0, 30, 40}) == ([0, 30], True)
    model.assert_as_if_unbroken(bucket_dir, [0, 40])


@pytest.mark.tpu_vm
def test_data_that_may_not_be_read_ends_the_job_with_its_last_loop_committed(tpu_vm, emulator):
    listener, faults = Listener(), FaultPlan(Fault("error", status=403, name="numbers-"))
    tpu, actions = tpu_vm(listener, loop=10, every=NEVER), {20: lambda: emulator.set_faults(faults)}
    with pytest.raises(tf.errors.PermissionDeniedError):
        model.train(tpu, 40, actions, without_read_ahead)
    assert listener.steps("committed") == [0, 20]


@pytest.mark.parametrize("last", [pytest.param(30, marks=pytest.mark.full), 40])
def test_without_it_the_starved_loop_ends_and_the_log_says_that_the_data_starts_again(
    either_tpu, bucket_dir, emulator, log, last
):
    """With no spare snapshot to fall back on, and only the data's bucket failing."""
    listener, faults = Listener(snapshot=False), FaultPlan(Fault("error", name="numbers-"))

    def fail_for_a_while():
        emulator.set_faults(faults)
        heal_when(emulator, lambda: "cannot read the training data" in log.text)

    tpu = either_tpu(listener, loop=10, every=NEVER)
    loops = model.train(tpu, last, {20: fail_for_a_while}, without_read_ahead, NO_INPUT_HOOK)
    assert loops.ends == list(range(10, last + 1, 10))
    assert_exact(bucket_dir, [0, last])
    if last == 40:
        assert loops.starts_of_sessions == [0, 30]
        assert "from step 30, but reads its data from the beginning" in log.text
        assert "checkpoint_input_pipeline=True" in log.text


@pytest.mark.tpu_vm
def test_a_spare_holds_meshs_slices_of_its_own_step(tpu_vm, bucket_dir, emulator, log):
    from tests.training.pod.mesh_model import mesh_estimator

    tpu = mesh_estimator([], bucket_dir, loop=10, every=NEVER)
    listener = attach(tpu, Listener())
    input_hook = tf.data.experimental.CheckpointInputPipelineHook(tpu_vm(None, every=NEVER))
    tf.disable_control_flow_v2()  # Mesh cannot make its slices inside a function.
    try:
        actions = {20: outage(emulator, listener, log)}
        loops = model.train(tpu, 30, actions, without_read_ahead, [input_hook])
    finally:
        tf.enable_control_flow_v2()
    assert loops.starts_of_sessions == [0, 20]
    assert_exact(bucket_dir, [0, 30])


@pytest.mark.tpu_vm
@pytest.mark.parametrize(
    ("every", "save_every", "staging_seconds"),
    [
        (NEVER, None, 0),
        pytest.param(NEVER, "1ms", 0, marks=pytest.mark.full),
        pytest.param(2, None, 0, marks=pytest.mark.full),
        (2, None, 0.5),  # So that the next save comes before the first is found to have failed.
    ],
)
def test_a_failed_read_that_waits_in_a_buffer_is_not_saved(
    tpu_vm, bucket_dir, emulator, monkeypatch, every, save_every, staging_seconds
):
    """Every session that restored it would fail at the same batch."""
    add_to = InputPipeline.add_to
    monkeypatch.setattr(
        InputPipeline, "add_to", lambda *a: (time.sleep(staging_seconds), add_to(*a))
    )
    listener, faults = (
        Listener(save_every=save_every),
        FaultPlan(Fault("error", name=r"numbers-8\b")),
    )
    emulator.set_faults(faults)

    class FailingTwice(tf.train.SessionRunHook):
        sessions = 0

        def after_create_session(self, session, coord):
            self.sessions += 1
            if self.sessions == 3:
                emulator.set_faults(None)

        def before_run(self, run_context):
            if self.sessions < 3 and run_context.session.run(tf.train.get_global_step()) == 12:
                eventually(lambda: sum(bool(one.fault) for one in emulator.requests()) >= 4)

    tpu = tpu_vm(listener, every=every, hooks=[FailingTwice()])
    loops = model.train(tpu, 20, None, lambda params: FROM_THE_BUCKET(params).prefetch(6))
    assert len(loops.starts_of_sessions) == 3
    model.assert_as_if_unbroken(bucket_dir, range(0, 21, min(every, 20)))


@pytest.mark.tpu_vm
def test_a_loop_that_stands_still_in_an_outage_has_the_one_before_staged(
    tpu_vm, bucket_dir, emulator
):
    """As with TensorFlow's default retries, which keep the input waiting for minutes."""
    listener = Listener()

    def starve(batch):
        if batch[0] == 25:
            emulator.set_faults(OUTAGE)
            eventually(lambda: 20 in listener.steps("staged"))
            emulator.set_faults(None)
        return batch

    def waiting(batch):
        return tf.ensure_shape(tf.py_func(starve, [batch], tf.int64), [1])

    tpu = tpu_vm(listener, loop=10, every=NEVER)
    loops = model.train(tpu, 30, None, model.batches(transform=waiting), NO_INPUT_HOOK)
    assert (loops.starts_of_sessions, listener.steps("staged")) == ([0], [0, 20, 30])
    model.assert_as_if_unbroken(bucket_dir, [0, 30])


def test_failing_writes_have_the_newest_work_staged_while_training_goes_on(
    bucket_dir, emulator, log
):
    listener = Listener()

    class StopOnceStaged(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if len(listener.steps("staged")) > 1:
                emulator.set_faults(None)
                run_context.request_stop()

    script = Script({2: lambda: (listener.wait(), emulator.set_faults(OUTAGE))})
    trainer = estimator(bucket_dir, every=10**9)
    trainer.train(lambda: tf.constant(0.0), [script, StopOnceStaged()], 10**9, None, [listener])
    assert "from a spare snapshot, since the bucket is failing" in log.text
    assert_exact(bucket_dir, [0, script.trained[-1]])


def test_off_a_tpu_a_failed_input_goes_back_to_a_recent_step(bucket_dir, emulator, log):
    def model_fn(features, labels, mode, params):
        with tf.control_dependencies([features]):
            return counter_model()(features, labels, mode, params)

    listener, trainer = Listener(), estimator(bucket_dir, model_fn, every=NEVER)
    first = Script({1: listener.wait})
    script = Script({3: lambda: outage(emulator, listener, log)()})
    trainer.train(lambda: without_read_ahead(None), [first, script], None, 12, [listener])
    assert script.trained.count(1) == script.trained.count(2) == 1
    assert "since the input has failed" in log.text
    assert_exact(bucket_dir, [0, 12])


def test_off_a_tpu_a_step_that_stands_still_has_the_one_before_staged(bucket_dir, emulator):
    def model_fn(features, labels, mode, params):
        with tf.control_dependencies([tf.py_func(starve, [tf.train.get_global_step()], [])]):
            return counter_model()(features, labels, mode, params)

    def starve(step):
        if step == 2:
            emulator.set_faults(OUTAGE)
            eventually(lambda: 2 in listener.steps("staged"))
            emulator.set_faults(None)

    listener = Listener()
    train(estimator(bucket_dir, model_fn, every=NEVER), listener, 3, {1: listener.wait})
    assert listener.steps("staged") == [0, 2, 3]
