"""`checkpoint_input_pipeline`: its state is of the step that is restored, with us or without."""

import time

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.pod.model import assert_as_if_unbroken
from tests.training.support import (
    OUTAGE,
    Listener,
    estimator,
    eventually,
    needs_short_retries,
    stored_steps,
)
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


@pytest.mark.every_stack
@pytest.mark.full
def test_a_run_moves_from_us_to_stock_and_back_on_the_same_batches(tpu, bucket_dir):
    for last, listener in [(4, Listener()), (8, None), (12, Listener())]:
        model.train(tpu(listener), last)
    time.sleep(6)  # Stock wrote step 4 again, and TensorFlow caches a file's size for 5 s.
    assert_as_if_unbroken(bucket_dir, [0, 4, 8, 12])


def test_a_step_left_in_the_stage_brings_its_state_along(tpu, bucket_dir, emulator):
    listener = Listener(shutdown_grace=0.5)

    def crash():
        eventually(lambda: 8 in listener.steps("staged"))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        model.train(tpu(listener), 12, {2: lambda: emulator.set_faults(OUTAGE), 8: crash})
    emulator.set_faults(None)
    assert model.train(tpu(Listener()), 12).starts_of_sessions == [8]
    assert_as_if_unbroken(bucket_dir, [0, 4, 8, 12])


def test_the_state_of_a_step_that_was_never_committed_is_not_used(
    tpu, bucket_dir, emulator, tmp_path
):
    emulator.set_faults(FaultPlan(Fault("error", status=400, name=r"model\.ckpt-4\.index")))
    with pytest.raises(CheckpointError, match="step 4 was not committed"):
        model.train(tpu(Listener()), 4)
    assert emulator.names(f"{bucket_dir}/input.ckpt-4.index")
    emulator.set_faults(None)
    another_machine = Listener(staging_dir=tmp_path)
    model.train(tpu(another_machine), 4)
    assert_as_if_unbroken(bucket_dir, [0, 4])


@needs_short_retries
@pytest.mark.parametrize("operation", ["list", "read"])
@pytest.mark.full
def test_its_restore_waits_out_an_outage_in_the_same_session(tpu, bucket_dir, emulator, operation):
    model.train(tpu(Listener()), 4)
    name = "input.ckpt" if operation == "read" else None
    fault = Fault("error", client="tensorflow", operations=[operation], name=name, times=8)

    class Outage(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            emulator.set_faults(FaultPlan(fault))

    listener = Listener()
    assert model.train(tpu(listener, hooks=[Outage()]), 8).starts_of_sessions == [4]
    assert listener.status().retries > 0
    assert_as_if_unbroken(bucket_dir, [0, 4, 8])


@pytest.mark.every_stack
def test_in_one_process_it_resumes_and_is_deleted_with_its_step(folder):
    seen = []

    class Reader(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs("IteratorGetNext:0")

        def after_run(self, run_context, run_values):
            seen.append(run_values.results)

    def shuffled():
        return tf.data.Dataset.range(9).shuffle(4, seed=1).map(lambda n: (n, n))

    for last in (3, 9):
        trained = estimator(folder, keep=1)
        attach(trained, Listener())
        hooks = [tf.data.experimental.CheckpointInputPipelineHook(trained), Reader()]
        trained.train(shuffled, hooks, max_steps=last)
    assert sorted(seen) == list(range(9))
    assert stored_steps(folder) == [9]
    assert tf.io.gfile.glob(f"{folder}/input.ckpt-*.index") == [f"{folder}/input.ckpt-9.index"]


@pytest.mark.full
def test_without_a_state_of_its_step_it_takes_what_stock_takes_and_warns(tpu, bucket_dir, log):
    model.train(tpu(Listener()), 4)
    model.train(tpu(Listener()), 8, hooks=[tf.train.SessionRunHook()])
    model.train(tpu(Listener()), 10)
    assert f"not saved at step 8. It goes on from {bucket_dir}/input.ckpt-4" in log.text
    assert model.summaries(bucket_dir)[-2:] == [(9, 4), (10, 5)]
