"""Training in one process while the bucket fails."""

import threading
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    assert_exact,
    estimator,
    eventually,
    heal_when,
    input_fn,
    quick_retry,
    scalars,
    train,
)
from tfckpt_hooks import CheckpointError, WriterConflictError, attach
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


def crash():
    raise ZeroDivisionError("the model's own error")


def leave_steps_staged(bucket_dir, emulator):
    """Step 0 is committed, steps 2 and 4 are left in the stage, and the bucket is down."""
    listener = Listener(shutdown_grace=0.5)

    def fail_bucket():
        listener.wait()
        emulator.set_faults(OUTAGE)

    def crash_once_staged():
        eventually(lambda: 4 in listener.steps("staged"))
        crash()

    with pytest.raises(ZeroDivisionError):
        train(estimator(bucket_dir), listener, 9, {1: fail_bucket, 5: crash_once_staged})
    assert listener.status().pending_steps == (2, 4)
    return listener


def test_a_total_outage_costs_no_step_no_checkpoint_and_no_summary(bucket_dir, emulator):
    listener, at_the_end = Listener(), []

    def heal():
        at_the_end.append(listener.status())
        emulator.set_faults(None)

    model = estimator(bucket_dir)
    trained = train(model, listener, 8, {1: lambda: emulator.set_faults(OUTAGE), 8: heal})
    assert trained == list(range(1, 9))
    assert at_the_end[0].pending_steps[-3:] == (2, 4, 6)
    assert at_the_end[0].retries > 0
    assert_exact(bucket_dir, [0, 2, 4, 6, 8])
    assert [step for step, _ in scalars(bucket_dir)["loss"]] == trained


def test_every_kind_of_fault_at_once_changes_nothing(bucket_dir, emulator):
    rates = {"error": 0.2, "lose_reply": 0.1, "flip_byte": 0.2, "reset": 0.05, "stall": 0.01}
    plan = FaultPlan(*(Fault(action, rate=r, client="http") for action, r in rates.items()))
    emulator.set_faults(plan)
    train(estimator(bucket_dir, keep=2), Listener(retry=quick_retry(stall_timeout=1)), 4)
    assert len({request.fault for request in emulator.requests()}) >= 5
    assert_exact(bucket_dir, [2, 4])
    assert [step for step, _ in scalars(bucket_dir)["loss"]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("status", "retry"), [(503, {"max_attempts": 3}), (503, {"deadline": 2}), (400, {})]
)
def test_giving_up_names_step_object_status_and_stage(bucket_dir, emulator, status, retry):
    listener = Listener(retry=quick_retry(**retry))
    emulator.set_faults(FaultPlan(Fault("error", status=status, name="ckpt-2.index")))
    with pytest.raises(CheckpointError) as caught:
        train(estimator(bucket_dir), listener, 2)
    message = str(caught.value)
    for fact in ("step 2", f"{bucket_dir}/model.ckpt-2.index", f"HTTP {status}"):
        assert fact in message
    staged = next(e.path for e in listener.events if (e.kind, e.step) == ("staged", 2))
    assert staged in message
    assert Path(staged, "index").exists()
    assert_exact(bucket_dir, [0])
    if status == 400:
        assert len([request for request in emulator.requests() if request.fault]) == 1


def test_a_failure_in_the_background_stops_training_at_the_next_step(bucket_dir, emulator):
    emulator.set_faults(FaultPlan(Fault("error", status=400, name="ckpt-2.index")))
    listener, script = Listener(), Script()
    wait = {3: lambda: eventually(lambda: listener.status().error)}
    with pytest.raises(CheckpointError, match="step 2"):
        train(estimator(bucket_dir), listener, 100, wait, hooks=[script])
    assert script.trained == [1, 2, 3]


@pytest.mark.parametrize(
    ("operation", "permission"),
    [("list", "list"), ("write", "create"), ("stat", "get"), ("delete", "delete")],
)
def test_a_missing_permission_is_named_before_step_one(bucket_dir, emulator, operation, permission):
    emulator.set_faults(FaultPlan(Fault("error", status=403, operations=[operation])))
    model, script = estimator(bucket_dir), Script()
    attach(model, Listener())
    with pytest.raises(
        CheckpointError, match=rf"anonymous caller needs storage.objects.{permission}"
    ):
        model.train(input_fn, [script], max_steps=2)
    assert script.trained == []
    assert not [request for request in emulator.requests() if request.operation == "bucket"]


def test_when_training_raises_staged_steps_drain_and_its_error_is_kept(bucket_dir):
    with pytest.raises(ZeroDivisionError):
        train(estimator(bucket_dir), Listener(), 9, {5: crash})
    assert_exact(bucket_dir, [0, 2, 4])


def test_a_restart_waits_out_the_outage_and_goes_on_from_the_stage(bucket_dir, emulator):
    leave_steps_staged(bucket_dir, emulator)
    model, script, skipped = estimator(bucket_dir), Script(), []
    listener = attach(model, Listener())
    heal_when(emulator, lambda: listener.status().retries >= 5)

    def skipping_input_fn():
        """Asks what mesh's skip_seen_data asks, and in another outage."""
        emulator.set_faults(OUTAGE)
        skipped.append(model.latest_checkpoint() and model.get_variable_value("global_step"))
        emulator.set_faults(None)
        return input_fn()

    model.train(skipping_input_fn, [script], max_steps=6)
    assert (skipped, script.trained) == ([4], [5, 6])
    assert_exact(bucket_dir, [0, 2, 4, 6])
    assert [step for step, _ in scalars(bucket_dir)["loss"]] == [1, 2, 3, 4, 5, 6]


def test_max_steps_is_judged_after_the_stage_is_committed(bucket_dir, emulator):
    leave_steps_staged(bucket_dir, emulator)
    emulator.set_faults(None)
    model, script = estimator(bucket_dir), Script()
    attach(model, Listener())
    model.train(input_fn, [script], max_steps=4)
    assert script.trained == []
    assert_exact(bucket_dir, [0, 2, 4])


def test_a_restart_never_starts_afresh_if_the_bucket_stays_down(bucket_dir, emulator):
    emulator.set_faults(OUTAGE)
    model, script = estimator(bucket_dir), Script()
    attach(model, Listener(retry=quick_retry(deadline=0.5)))
    with pytest.raises(CheckpointError, match="HTTP 503"):
        model.train(input_fn, [script], max_steps=4)
    assert script.trained == []


@pytest.mark.parametrize("operation", ["list", "read"])
def test_a_restore_that_meets_503s_is_tried_again(bucket_dir, emulator, operation):
    train(estimator(bucket_dir), Listener(), 2)
    model, script = estimator(bucket_dir), Script()
    listener = attach(model, Listener())

    def failing_input_fn():
        emulator.set_faults(FaultPlan(Fault("error", operations=[operation], name="ckpt-2[.]?")))
        return input_fn()

    heal_when(emulator, lambda: listener.status().retries >= 1)
    model.train(failing_input_fn, [script], max_steps=3)
    assert script.trained == [3]
    assert f"cannot {operation} {bucket_dir}/model.ckpt-2" in listener.events[0].message


def test_a_session_rebuilt_in_an_outage_goes_on_from_the_stage(bucket_dir, emulator):
    listener, threads = Listener(), []

    def our_threads():
        names = [thread.name for thread in threading.enumerate()]
        threads.append([names.count(f"tfckpt-{n}") for n in ("commit", "side-files", "stalls")])

    def preempt():
        retries = listener.status().retries
        heal_when(emulator, lambda: listener.status().retries > retries + 5)
        raise tf.errors.AbortedError(None, None, "preempted")

    actions = {1: lambda: emulator.set_faults(OUTAGE), 6: preempt, 7: our_threads}
    assert train(estimator(bucket_dir), listener, 8, actions) == [1, 2, 3, 4, 5, 5, 6, 7, 8]
    assert threads == [[1, 1, 1]]
    assert sorted(listener.steps("committed")) == [0, 2, 4, 6, 8]
    assert_exact(bucket_dir, [0, 2, 4, 6, 8])


def test_a_garbled_state_file_is_mended_loudly(folder, log):
    estimator(folder).train(input_fn, max_steps=4)
    Path(folder, "checkpoint").write_bytes(b"\0\xffgarbled")
    assert train(estimator(folder), Listener(), 6) == [5, 6]
    assert "Going on from step 4" in log.text
    assert_exact(folder, [0, 2, 4, 6])


def test_the_older_of_two_jobs_stops(bucket_dir, tmp_path):
    older = Listener()

    def newer_job():
        older.wait()
        newer = Listener(staging_dir=tmp_path / "another host")
        assert train(estimator(bucket_dir, every=3), newer, 5) == [3, 4, 5]

    with pytest.raises(WriterConflictError, match="taken over"):
        train(estimator(bucket_dir), older, 8, {4: newer_job})
    assert_exact(bucket_dir, [0, 2, 5])
