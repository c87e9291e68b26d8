"""The TPU branch through outages, lost hosts and failing sessions."""

import threading
import time
from types import SimpleNamespace

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import session_support
from tensorflow_estimator.python.estimator.tpu.tpu_estimator import TPUInfeedOutfeedSessionHook

from tests.training.pod import model
from tests.training.pod.model import assert_as_if_unbroken
from tests.training.pod.pretend_tpu import OUTFEED_DEPTH
from tests.training.support import (
    OUTAGE,
    Listener,
    eventually,
    needs_short_retries,
    quick_retry,
    stored_steps,
)
from tfckpt_hooks import CheckpointError
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.training.routes.direct import DirectRoute
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.summaries.from_hosts import HostSummaries

pytestmark = pytest.mark.tensorflow
every_stack = pytest.mark.every_stack


@pytest.mark.full
def test_stock_gives_the_weights_that_these_tests_expect(tpu, bucket_dir):
    model.train(tpu(None), 8)
    assert_as_if_unbroken(bucket_dir, [0, 4, 8])


@every_stack
@pytest.mark.parametrize("route", ["direct", pytest.param("gather", marks=pytest.mark.full)])
def test_an_outage_costs_no_step_checkpoint_or_summary(tpu, bucket_dir, emulator, route):
    loop = OUTFEED_DEPTH  # So that an outfeed that stood still would fill.
    listener = Listener(route=route)
    actions = {0: lambda: emulator.set_faults(OUTAGE), 3 * loop: lambda: emulator.set_faults(None)}
    loops = model.train(tpu(listener, loop=loop, every=loop), 4 * loop, actions)
    assert loops.starts_of_sessions == [0]
    assert_as_if_unbroken(bucket_dir, range(0, 4 * loop + 1, loop))
    assert model.summaries(bucket_dir) == [(n + 1, n) for n in range(4 * loop)]
    written = [r.name for r in emulator.requests() if r.client == "tensorflow" and r.bytes_in]
    assert [name for name in written if "/.tfckpt/parts/" not in name] == []


def test_the_last_summaries_arrive_from_a_busy_host_whose_write_still_hangs(
    tpu, bucket_dir, monkeypatch
):
    fetch_last = HostSummaries.fetch_last
    monkeypatch.setattr(HostSummaries, "fetch_if_due", lambda *_: None)  # The host_call lags.
    monkeypatch.setattr(HostSummaries, "fetch_last", lambda *a: (time.sleep(2), fetch_last(*a)))
    monkeypatch.setattr(SnapshotSaver, "is_host_writing", True)
    model.train(tpu(Listener(route="direct")), 4)
    assert model.summaries(bucket_dir) == [(n + 1, n) for n in range(4)]


def test_a_host_lost_and_back_costs_the_steps_since_the_last_save(tpu, cluster, bucket_dir):
    listener = Listener(route="direct")

    def lose_host():
        listener.wait()
        cluster.kill(2)
        threading.Timer(1, cluster.start, [2]).start()

    loops = model.train(tpu(listener), 12, {6: lose_host})
    assert loops.starts_of_sessions == [0, 4]
    assert {1, 2} <= {step for step, _ in model.summaries(bucket_dir)}
    assert_as_if_unbroken(bucket_dir, [0, 4, 8, 12])


def test_a_host_frozen_between_saves_is_named_and_stops_the_job(tpu, cluster, bucket_dir, log):
    listener = Listener(route="direct", retry=quick_retry(deadline=3))
    with pytest.raises(CheckpointError, match=r"no answer from /job:worker/task:2\. Check that"):
        model.train(tpu(listener), 12, {6: lambda: (listener.wait(), cluster.freeze(2))})
    assert "Training stands still" in log.text
    assert_as_if_unbroken(bucket_dir, [0, 4])


@pytest.mark.parametrize(
    "name", ["after_create_session", pytest.param("end", marks=pytest.mark.full)]
)
def test_so_is_one_that_freezes_as_tpuestimators_own_hooks_start_or_end(
    tpu, cluster, monkeypatch, name
):
    listener = Listener(route="direct", retry=quick_retry(deadline=3))
    stock = getattr(TPUInfeedOutfeedSessionHook, name)

    def freezing(feeds, session, *rest):
        if name == "end":
            listener.wait()
            cluster.freeze(2)
            session.run("w2/Read/ReadVariableOp:0")  # As a feed that is still at work would.
        stock(feeds, session, *rest)
        cluster.freeze(2)

    monkeypatch.setattr(TPUInfeedOutfeedSessionHook, name, freezing)
    with pytest.raises(CheckpointError, match=r"no answer from .*/job:worker/task:2"):
        model.train(tpu(listener), 2)


@every_stack
def test_maintenance_saves_first_so_the_reset_costs_no_step(tpu, bucket_dir, monkeypatch):
    lame = iter([None, None, ["a worker"]])
    workers = SimpleNamespace(lame_workers=lambda: next(lame, None), shutdown=lambda **_: None)

    def answer_heartbeats(hook, session, coord):  # Only TPU hosts do.
        hook._heartbeat_supported, hook._workers = True, workers

    hook = session_support.GracefulShutdownHook
    monkeypatch.setattr(hook, "after_create_session", answer_heartbeats)
    loops = model.train(tpu(Listener(route="direct", max_loop_time=None)), 10)
    assert (loops.starts_of_sessions, loops.ends) == ([0, 6], [2, 4, 6, 8, 10])
    assert_as_if_unbroken(bucket_dir, [0, 4, 6, 8, 10])


class FailingStart(tf.train.SessionRunHook):
    def __init__(self, times):
        self.times = times

    def after_create_session(self, session, coord):
        self.times -= 1
        if self.times >= 0:
            raise tf.errors.UnavailableError(None, None, "the TPU is not ready")


@every_stack
def test_an_error_while_the_first_save_is_staging_gives_a_new_session(tpu, bucket_dir, monkeypatch):
    failing, fill = FailingStart(1), DirectRoute.fill

    def slow_fill(route, pending, snapshot):
        eventually(lambda: snapshot.step or snapshot.awaited)
        fill(route, pending, snapshot)

    monkeypatch.setattr(DirectRoute, "fill", slow_fill)
    listener = Listener(route="direct")
    model.train(tpu(listener), 4, hooks=[failing])
    assert (listener.steps("lost"), listener.steps("committed")) == ([], [0, 4])
    assert_as_if_unbroken(bucket_dir, [0, 4])


def test_sessions_that_keep_failing_are_paced_and_given_up_on(tpu, log):
    listener = Listener(retry=quick_retry(initial_delay=0.5, max_delay=1, deadline=8))
    with pytest.raises(CheckpointError, match=r"sessions in a row .*the TPU is not ready"):
        model.train(tpu(listener), 4, hooks=[FailingStart(10**9)])
    assert "Making another in" in log.text


@needs_short_retries
@pytest.mark.parametrize("feed", ["infeed", pytest.param("outfeed", marks=pytest.mark.full)])
def test_a_feed_that_dies_of_an_ignored_error_gives_a_new_session(
    tpu, bucket_dir, emulator, log, feed
):
    """Each reads the bucket itself, at one batch. The loop is too long to end without its feed."""
    loop, url = 2 * OUTFEED_DEPTH, f"{bucket_dir}-data/file"
    emulator.write(url, b"")
    emulator.set_faults(FaultPlan(Fault("error", name="-data/file")))

    def reading(batch):
        name = tf.where(tf.equal(tf.reduce_sum(batch), loop + 3), url, "/dev/null")
        return batch + tf.cast(tf.strings.length(tf.io.read_file(name)), tf.int64)

    class Healer(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            if "thread has died" in log.text:
                emulator.set_faults(None)

    host_call = (lambda folder, step, batch: [reading(batch)]) if feed == "outfeed" else None
    estimator = tpu(Listener(), loop=loop, every=loop, host_call=host_call, hooks=[Healer()])
    input_fn = model.batches(transform=reading if feed == "infeed" else None)
    ignoring = tf.data.experimental.CheckpointInputPipelineHook(estimator, "ignore")
    loops = model.train(estimator, 2 * loop, input_fn=input_fn, hooks=[ignoring])
    assert f"The TPU's {feed} thread has died of AbortedError" in log.text
    assert loops.starts_of_sessions == [0, loop]
    assert_as_if_unbroken(bucket_dir, [0, loop, 2 * loop])


def test_a_feed_that_dies_of_any_other_error_stops_the_job_with_it(tpu, bucket_dir):
    def missing_file(folder, step, batch):
        return [tf.io.read_file(f"{folder}/absent")]

    with pytest.raises(tf.errors.NotFoundError, match="absent"):
        model.train(tpu(Listener(), loop=200, host_call=missing_file), 200)
    steps = stored_steps(bucket_dir)  # With the spare of the last loop that ended, if one did.
    assert steps[0] == 0 and len(steps) <= 2
    assert_as_if_unbroken(bucket_dir, steps)
