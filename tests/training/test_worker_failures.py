"""Workers that die or freeze in the middle of a save."""

import threading

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    Listener,
    assert_exact,
    counter_model,
    eventually,
    quick_retry,
    train,
)
from tfckpt_hooks import CheckpointError
from tfckpt_hooks.training.routes.direct import DirectRoute
from tfckpt_hooks.training.routes.gather import GatherRoute

pytestmark = pytest.mark.tensorflow

ROUTES = {"gather": GatherRoute, "direct": DirectRoute}


@pytest.fixture
def pod(cluster, bucket_dir):
    yield cluster.estimator(bucket_dir, counter_model(devices=cluster.devices))
    cluster.thaw(2)


def before_staging(monkeypatch, route, step, action):
    fill, actions = ROUTES[route].fill, {step: action}

    def interrupted(self, pending, snapshot):
        actions.pop(snapshot.step, lambda: None)()
        fill(self, pending, snapshot)

    monkeypatch.setattr(ROUTES[route], "fill", interrupted)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.full
def test_a_preempted_worker_costs_only_the_unstaged_snapshot(
    pod, cluster, bucket_dir, monkeypatch, route
):
    listener, restarted = Listener(route=route, shutdown_grace=4), threading.Event()

    def preempt():
        cluster.kill(2)
        cluster.start(2)
        restarted.set()

    before_staging(monkeypatch, route, 4, preempt)
    trained = train(pod, listener, 6, {5: restarted.wait})
    assert trained == [1, 2, 3, 4, 3, 4, 5, 6]
    assert listener.steps("lost") == [4]
    assert listener.steps("committed") == [0, 2, 4, 6]
    assert_exact(bucket_dir, [0, 2, 4, 6])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.full
def test_a_worker_frozen_in_staging_is_named_and_cannot_hang_the_job(
    pod, cluster, bucket_dir, monkeypatch, route
):
    listener, frozen = Listener(route=route, retry=quick_retry(deadline=5)), threading.Event()
    before_staging(monkeypatch, route, 2, lambda: (cluster.freeze(2), frozen.set()))
    where = r"step 2 is in its staging phase; no answer from shard 3 on /job:worker/task:2\."
    with pytest.raises(CheckpointError, match=where):
        train(pod, listener, 6, {3: frozen.wait})
    assert_exact(bucket_dir, [0])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.full
def test_a_worker_restarted_in_the_last_save_is_an_error_without_retries(
    pod, cluster, bucket_dir, monkeypatch, route
):
    listener = Listener(route=route)
    before_staging(monkeypatch, route, 2, lambda: (cluster.kill(2), cluster.start(2)))
    with pytest.raises(CheckpointError, match="newest committed step is 0"):
        train(pod, listener, 2)
    assert listener.steps("lost") == [2]
    assert listener.status().retries <= 2 * len(cluster.devices)


@pytest.mark.full
def test_a_worker_frozen_in_the_snapshot_is_named(pod, cluster, bucket_dir):
    listener = Listener(retry=quick_retry(deadline=6))

    class Freezer(tf.train.CheckpointSaverListener):
        def before_save(self, session, step):
            if step == 2:
                eventually(lambda: listener.status().committed_step == 0)
                cluster.freeze(2)

    with pytest.raises(
        CheckpointError, match=r"snapshot phase; no answer from shard 3 on .*task:2"
    ):
        pod.train(lambda params: (0.0, 0.0), max_steps=4, saving_listeners=[listener, Freezer()])
    assert_exact(bucket_dir, [0])
