"""Jobs that share a process or a run disturb each other only on purpose."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.training import usages
from tests.training.processes import starting
from tests.training.support import (
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    eventually,
    input_fn,
    stored_steps,
    train,
)
from tests.training.usages import Bench, with_variable
from tfckpt_hooks import CheckpointError, Retention, WriterConflictError, attach, open_run

pytestmark = pytest.mark.tensorflow


@pytest.mark.every_stack
@pytest.mark.parametrize("first_to_end", [0, 1])
def test_jobs_on_two_threads_end_in_either_order(tmp_path, first_to_end):
    folders = [str(tmp_path / name) for name in "ab"]
    began, may_end = ([threading.Event() for _ in folders] for _ in range(2))

    def job(number):
        pause = {3: lambda: (began[number].set(), may_end[number].wait(60))}
        return train(estimator(folders[number]), Listener(), 4 + number, pause)

    with ThreadPoolExecutor(2) as pool:
        jobs = []
        for number in (0, 1):
            jobs.append(pool.submit(job, number))
            assert began[number].wait(60)
        for number in (first_to_end, 1 - first_to_end):
            may_end[number].set()
            jobs[number].result()
    assert_exact(folders[0], [0, 2, 4])
    assert_exact(folders[1], [0, 2, 4, 5])
    for folder in folders:  # Nothing of either job is left in TensorFlow.
        estimator(folder).train(input_fn, max_steps=6)
        assert tf.train.latest_checkpoint(folder).endswith("-6")


def test_a_launch_that_cannot_train_stops_no_healthy_job(bucket_dir, tmp_path):
    def launch_badly(error, model_fn, **settings):
        broken = tf.estimator.Estimator(model_fn, bucket_dir)
        attach(broken, Listener(**settings))
        with pytest.raises(error) as caught:
            broken.train(input_fn, max_steps=100)
        return str(caught.value)

    def changed(features, labels, mode, params):
        tf.get_variable("extra", [])
        return with_variable(shape=[3], dtype=tf.float64)(features, labels, mode, params)

    def launch_all():
        healthy.wait()
        launch_badly(ZeroDivisionError, lambda features, labels: 1 / 0)
        launch_badly(ZeroDivisionError, lambda features, labels: 1 / 0, staging_dir=tmp_path)
        launch_badly(tf.errors.InvalidArgumentError, with_variable(shape=[3], use_resource=True))
        messages.append(launch_badly(tf.errors.NotFoundError, changed, staging_dir=tmp_path))

    healthy, messages = Listener(), []
    bench = Bench(bucket_dir, lambda model: attach(model, healthy))
    with ThreadPoolExecutor(1) as pool:
        script = Script({12: lambda: pool.submit(launch_all).result()})
        bench.estimator(model_fn=with_variable()).train(input_fn, [script], max_steps=20)
    assert bench.latest() == [20, 20]
    assert "Key extra not found" in messages[0]
    assert "v is (3,) in the model but (2,) in the checkpoint" in messages[0]
    assert "v is float64 in the model but float32 in the checkpoint" in messages[0]


def reading(file):
    def model_fn(features, labels, mode, params):
        lines = tf.data.make_one_shot_iterator(tf.data.TextLineDataset(str(file)).repeat())
        with tf.control_dependencies([lines.get_next()]):
            return counter_model()(features, labels, mode, params)

    return model_fn


@pytest.mark.parametrize("is_on_this_machine", [True, False])
def test_beside_a_live_job_a_launch_takes_over_only_once_it_has_made_a_step(
    bucket_dir, tmp_path, is_on_this_machine
):
    def launch(file, last, actions=None):
        listener = Listener(staging_dir=None if is_on_this_machine else tmp_path)
        return train(estimator(bucket_dir, reading(tmp_path / file)), listener, last, actions)

    def launch_badly():
        healthy.wait()
        with pytest.raises(tf.errors.NotFoundError, match="typo"):
            pool.submit(launch, "typo", 20).result()

    def launch_well():
        healthy.wait()
        good.append(pool.submit(launch, "data", 12, {7: lambda: (go_on.set(), saved.wait(60))}))
        assert go_on.wait(60)

    def let_the_other_step():
        healthy.wait()
        saved.set()
        eventually(lambda: healthy.status().error)

    (tmp_path / "data").write_text("line")
    healthy, good, go_on, saved = Listener(), [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(WriterConflictError):
            actions = {3: launch_badly, 7: launch_well, 9: let_the_other_step}
            train(estimator(bucket_dir), healthy, 20, actions)
        first, again, *rest = good[0].result()
    assert (first, rest[-1]) == (7, 12) and again >= 9  # It goes on from the other's newest.
    assert_exact(bucket_dir, stored_steps(bucket_dir))
    assert {0, 2, 4, 6, 8, 12} <= set(stored_steps(bucket_dir))


@pytest.mark.parametrize(("rules", "kept"), [(None, [0, 4, 8, 10]), (Retention(), [0, 4, 10])])
def test_a_job_without_a_retention_goes_by_the_last_jobs(folder, rules, kept):
    train(estimator(folder, keep=1), Listener(retention=Retention(keep_every_steps=4)), 6)
    train(estimator(folder, keep=1), Listener(retention=rules), 10)
    assert stored_steps(folder) == kept


def test_a_route_that_cannot_work_stops_no_healthy_job(folder):
    def launch_badly():
        with pytest.raises(CheckpointError, match="needs a gs:// model_dir"):
            train(estimator(folder), Listener(route="direct"), 9)

    assert train(estimator(folder), Listener(), 4, {3: launch_badly}) == [1, 2, 3, 4]


@pytest.mark.every_stack
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_bare_listener_goes_back_past_a_damaged_last_checkpoint(folder, in_a_hook):
    def train_bare():
        script, listeners = Script(), [Listener()]
        hooks = [script]
        if in_a_hook:
            hooks.append(tf.train.CheckpointSaverHook(folder, save_steps=2, listeners=listeners))
        estimator(folder).train(input_fn, hooks, None, 4, None if in_a_hook else listeners)
        return script.trained

    train_bare()
    next(Path(folder).glob("model.ckpt-4.data-*")).unlink()
    assert train_bare() == [3, 4]
    assert train_bare() == []
    assert_exact(folder, [0, 2, 4])


def test_an_estimator_that_a_bare_listener_trained_reads_through_us_and_saves_only_with_it(folder):
    model, listener = tf.estimator.Estimator(usages.model_fn, folder), Listener()
    train(model, listener, 2)
    Path(folder, "checkpoint").write_text("garbled")
    with pytest.raises(CheckpointError, match="state file"):  # Stock answers from fresh weights.
        model.evaluate(input_fn, steps=1)
    model.train(input_fn, max_steps=3)
    assert listener.steps("committed") == [0, 2]


@pytest.mark.full
def test_a_chief_and_a_worker_train_and_resume_under_a_collective_strategy(
    folder, tmp_path, monkeypatch
):
    def free_address():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return f"127.0.0.1:{server.getsockname()[1]}"

    with starting("tests.training.collective_job", folder, tmp_path) as start:
        for last in (3, 6):
            cluster, jobs = {"chief": [free_address()], "worker": [free_address()]}, []
            for role in cluster:
                config = {"cluster": cluster, "task": {"type": role, "index": 0}}
                monkeypatch.setenv("TF_CONFIG", json.dumps(config))
                jobs.append(start(last))
            assert [job.process.wait(120) for job in jobs] == [0, 0]
            assert "saves and restores the stock way" in jobs[0].log
            assert tf.train.load_variable(folder, "global_step") == last
    assert tf.train.load_variable(folder, "w") == 6


def test_a_run_is_running_again_as_soon_as_its_process_calls_train_again(folder):
    def model_fn(features, labels, mode, params):
        with open_run(folder) as run:
            eventually(lambda: run.status().state == "running")
        return counter_model()(features, labels, mode, params)

    train(estimator(folder), Listener(), 2)
    assert train(estimator(folder, model_fn), Listener(), 3) == [3]
