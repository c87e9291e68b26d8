"""What a job does when its stage, its records or its bucket let it down."""

import logging
import shutil
import signal
import threading

import pytest
import tensorflow.compat.v1 as tf

from tests.training import usages
from tests.training.support import (
    OUTAGE,
    Listener,
    assert_exact,
    estimator,
    eventually,
    input_fn,
    quick_retry,
    stored_steps,
    train,
)
from tfckpt_hooks import CheckpointError, RateLimit, RetryPolicy, attach
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.transfer import upload

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize(("keep", "order"), [(None, [0, 20, *range(2, 20, 2)]), (2, [0, 20, 18])])
def test_after_an_outage_the_newest_step_is_committed_first(bucket_dir, emulator, keep, order):
    listener = Listener()

    def recover():
        eventually(lambda: 20 in listener.status().pending_steps and 20 in listener.steps("staged"))
        retries = listener.status().retries
        eventually(lambda: listener.status().retries > retries + 3)
        emulator.set_faults(None)
        listener.wait()

    actions = {1: lambda: (listener.wait(), emulator.set_faults(OUTAGE)), 21: recover}
    train(estimator(bucket_dir, keep=keep), listener, 21, actions)
    assert listener.steps("committed") == [*order, 21]
    assert_exact(bucket_dir, sorted([*order, 21])[-(keep or 0) :])


def test_deletes_hold_no_commit_up(bucket_dir, emulator):
    listener = Listener(retire_grace=0)
    stalled = FaultPlan(Fault("stall", operations=["delete"], name=r"model\.ckpt"))

    def check():
        assert listener.wait(30) and listener.steps("retired") == []
        emulator.set_faults(None)

    def await_delete():
        eventually(lambda: any(request.fault for request in emulator.requests()))

    actions = {1: lambda: emulator.set_faults(stalled), 3: await_delete, 7: check}
    train(estimator(bucket_dir, keep=1), listener, 8, actions)
    assert_exact(bucket_dir, [8])


def test_a_403_after_a_good_start_is_waited_out(bucket_dir, emulator):
    listener = Listener()
    forbidden = FaultPlan(Fault("error", status=403, seconds=1))
    train(estimator(bucket_dir), listener, 4, {2: lambda: emulator.set_faults(forbidden)})
    assert "HTTP 403" in next(e.message for e in listener.events if e.kind == "retrying")
    assert_exact(bucket_dir, [0, 2, 4])


def test_a_job_outlives_its_owner_record(bucket_dir, emulator):
    listener = Listener()
    delete = {3: lambda: (listener.wait(), emulator.delete(f"{bucket_dir}/.tfckpt/owner"))}
    train(estimator(bucket_dir), listener, 6, delete)
    assert_exact(bucket_dir, [0, 2, 4, 6])


def test_a_stage_deleted_in_an_outage_is_reported_and_training_goes_on(
    bucket_dir, emulator, tmp_path
):
    listener = Listener(staging_dir=tmp_path / "stage")

    def delete():
        eventually(lambda: listener.steps("staged") == [0, 2, 4])
        shutil.rmtree(tmp_path / "stage")
        emulator.set_faults(None)

    actions = {1: lambda: (listener.wait(), emulator.set_faults(OUTAGE)), 5: delete}
    train(estimator(bucket_dir), listener, 6, actions)
    assert (sorted(listener.steps("lost")), stored_steps(bucket_dir)) == ([2, 4], [0, 6])


def test_a_read_of_the_stage_that_never_returns_is_an_error(folder, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(upload.Body, "of_file", lambda *_, **__: released.wait(60) and 1 / 0)
    try:
        with pytest.raises(CheckpointError, match=r"without progress.*not committed: 0"):
            train(estimator(folder), Listener(retry=quick_retry(deadline=1)), 1)
    finally:
        released.set()


def test_wait_returns_for_the_steps_saved_so_far_while_uploads_lag(bucket_dir, emulator):
    listener, returned = Listener(), []
    emulator.set_faults(FaultPlan(latency=0.02))

    class KeepBusy(tf.train.SessionRunHook):
        def after_run(self, context, values):
            eventually(lambda: returned or len(listener.status().pending_steps) < 4)
            if returned:
                emulator.set_faults(None)
                context.request_stop()

    waiter = threading.Thread(target=lambda: returned.append(listener.wait()))
    trained = train(estimator(bucket_dir, every=1), listener, 60, {4: waiter.start}, [KeepBusy()])
    assert returned == [True] and trained[-1] < 60


def test_a_restore_that_tensorflow_reads_badly_once_is_tried_again(folder, monkeypatch):
    train(estimator(folder), Listener(), 2)
    stock, errors = tf.train.Saver.restore, [tf.errors.DataLossError(None, None, "Checksum")]

    def restore(*arguments):
        if errors:
            raise errors.pop()
        stock(*arguments)

    monkeypatch.setattr(tf.train.Saver, "restore", restore)
    assert train(estimator(folder), Listener(), 3) == [3]


def test_so_is_an_evaluation_between_steps(folder, monkeypatch):
    model = usages.Bench(folder, lambda model: attach(model, Listener())).estimator()
    stock, errors = tf.train.Saver.restore, [tf.errors.DataLossError(None, None, "Checksum")]

    def restore(*arguments):
        if errors:
            raise errors.pop()
        stock(*arguments)

    monkeypatch.setattr(tf.train.Saver, "restore", restore)
    specs = tf.estimator.TrainSpec(input_fn, 10), tf.estimator.EvalSpec(input_fn, 1)
    assert (tf.estimator.train_and_evaluate(model, *specs)[0]["w"], errors) == (10, [])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("stall_timeout", lambda: RetryPolicy(stall_timeout=1e300)),
        ("stall_timeout", lambda: RetryPolicy(stall_timeout=1e-9)),
        ("max_concurrency", lambda: RateLimit(max_concurrency=10**9)),
        ("bytes_per_second", lambda: Listener(rate=RateLimit(bytes_per_second=1))),
        ("requests_per_second", lambda: Listener(rate=RateLimit(requests_per_second=1e-9))),
        ("after_save", lambda: Listener(after_save="staged")),
        ("staging_dir", lambda: Listener(staging_dir="a\0b")),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(name, make):
    with pytest.raises(CheckpointError, match=name):
        make()


@pytest.mark.parametrize(("presses", "trained"), [(1, 3), (2, 2)])
def test_ctrl_c_saves_the_running_step_unless_it_is_pressed_again(folder, presses, trained):
    def press():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(estimator(folder, every=2), Listener(), 9, {3: press})
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert_exact(folder, sorted({0, 2, trained}))


def test_ctrl_c_in_a_hooks_evaluation_saves_too(folder):
    listener = Listener()

    def press():
        with listener._trainer.job.progress.doing("evaluating"):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(estimator(folder, every=100), listener, 9, {5: press})
    signal.signal(signal.SIGINT, before)
    assert_exact(folder, [0, 5])


class Spoil(tf.train.SessionRunHook):
    """Changes a weight after step 5, and fails before it has put that back. It does so once."""

    def __init__(self, error):
        self.errors = [error]

    def begin(self):
        self.change = tf.global_variables("w0")[0].assign_add(tf.ones([1000]))

    def before_run(self, run_context):
        if run_context.session.run(tf.train.get_global_step()) == 5 and self.errors:
            run_context.session.run(self.change)
            raise self.errors.pop()


@pytest.mark.parametrize("error", [BrokenPipeError(), tf.errors.NotFoundError(None, None, "a")])
def test_a_hook_that_fails_leaves_the_last_spare_and_not_what_it_had_changed(folder, error):
    listener = Listener()
    with pytest.raises(type(error)):
        train(estimator(folder, every=100), listener, 9, {1: listener.wait}, [Spoil(error)])
    first, spare = listener.steps("committed")
    assert_exact(folder, [first, spare])


def test_a_hook_whose_bucket_fails_does_not_send_training_back_to_the_last_save(folder):
    listener, error = Listener(), tf.errors.AbortedError(None, None, "All 10 retry attempts failed")
    trained = train(estimator(folder, every=100), listener, 9, {1: listener.wait}, [Spoil(error)])
    assert (trained.count(1), trained[-1]) == (1, 9)
    assert_exact(folder, stored_steps(folder))


def test_a_time_without_end_works(folder):
    endless = RetryPolicy(deadline=1e300, max_delay=1e300)
    train(estimator(folder), Listener(retry=endless, shutdown_grace=1e300, retire_grace=1e300), 2)
    assert_exact(folder, [0, 2])


def test_our_lines_name_the_package_in_absls_format(folder, log):
    from absl.logging import PythonFormatter

    train(estimator(folder), Listener(), 1)
    ours = [record for record in log.records if record.name == "tfckpt_hooks"]
    assert ours and all("tfckpt" in PythonFormatter().format(r).partition("]")[0] for r in ours)
    assert logging.INFO in {record.levelno for record in ours}
