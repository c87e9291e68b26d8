"""The listener among Estimator's other parts, on a healthy bucket."""

import dataclasses
import json
import os
import threading
from pathlib import Path

import gin
import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    input_fn,
    scalars,
    train,
)
from tfckpt_hooks import CheckpointError, RateLimit, StagedCheckpointListener, attach
from tfckpt_hooks.policy.thresholds import DEFAULT
from tfckpt_hooks.training.routes.local import LocalRoute

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]


def own_hook(model_dir, place, listeners=(), **saver_options):
    def extra():
        saver = tf.train.Saver(sharded=True, **saver_options)
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        hook = tf.train.CheckpointSaverHook(
            model_dir, save_steps=2, saver=saver, listeners=list(listeners)
        )
        return {place: [hook]}

    return counter_model(extra=extra)


def test_it_replaces_the_stock_save_and_says_so(bucket_dir, emulator, log):
    listener = Listener({"name_interval": DEFAULT.name_interval})
    train(estimator(bucket_dir), listener, 4)

    requests = emulator.requests()
    stock_writes = [r.name for r in requests if (r.client, r.operation) == ("tensorflow", "write")]
    assert not [name for name in stock_writes if "ckpt" in name or "checkpoint" in name]
    swaps = [r.time for r in requests if r.operation == "write" and r.name.endswith("/checkpoint")]
    assert min(later - earlier for earlier, later in zip(swaps, swaps[1:])) >= 1
    assert_exact(bucket_dir, [0, 2, 4])
    assert listener.steps("staged") == listener.steps("committed") == [0, 2, 4]
    for line in ("writer is active", 'route "local"', "step 4 staged", "step 4 committed"):
        assert line in log.text
    left = [name.split("/")[2] for name in emulator.names(f"{bucket_dir}/.tfckpt/")]
    assert left == ["journal", "owner", "status"]


@pytest.mark.parametrize("place", ["training_hooks", "training_chief_hooks"])
def test_it_works_through_a_models_own_hook_and_keeps_other_listeners(folder, place):
    calls = []

    class Other(tf.train.CheckpointSaverListener):
        def before_save(self, session, step):
            calls.append(("before", step))

        def after_save(self, session, step):
            calls.append(("after", step))
            return step == 4

        def end(self, session, step):
            calls.append(("end", tf.train.latest_checkpoint(folder)))

    train(estimator(folder, own_hook(folder, place, [Other()])), Listener(), 100)
    saves = [(when, step) for step in (0, 2, 4) for when in ("before", "after")]
    assert calls == [*saves, ("end", f"{folder}/model.ckpt-4")]
    assert_exact(folder, [0, 2, 4])
    assert [step for step, _ in scalars(folder)["loss"]] == [1, 2, 3, 4]


def test_it_works_with_tpu_estimator(folder):
    config = tf.estimator.tpu.RunConfig(model_dir=folder, save_checkpoints_steps=2)
    model = tf.estimator.tpu.TPUEstimator(
        counter_model(), config=config, use_tpu=False, train_batch_size=1
    )
    listener = attach(model, Listener())
    assert model.train(input_fn, max_steps=3) is model
    assert listener.steps("committed") == [0, 2, 3]
    assert_exact(folder, [0, 2, 3])


def test_training_goes_on_while_a_step_is_being_staged(folder, monkeypatch):
    trained_on, fill = threading.Event(), LocalRoute.fill

    def slow_fill(route, pending, snapshot):
        assert snapshot.step != 4 or trained_on.wait(60)
        fill(route, pending, snapshot)

    monkeypatch.setattr(LocalRoute, "fill", slow_fill)
    train(estimator(folder, every=4), Listener(), 8, {7: trained_on.set})
    assert_exact(folder, [0, 4, 8])


def test_keep_checkpoint_max_holds_across_restarts_and_a_lowered_limit(folder):
    train(estimator(folder, keep=3), Listener(), 8)
    assert_exact(folder, [4, 6, 8])
    train(estimator(folder, keep=2), Listener(), 10)
    assert_exact(folder, [8, 10])
    assert not list(Path(folder).glob("model.ckpt-6*"))


def test_keep_checkpoint_every_n_hours_holds(folder):
    train(estimator(folder, keep=1, keep_checkpoint_every_n_hours=1e-9), Listener(), 6)
    assert_exact(folder, [2, 4, 6])
    assert len(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths) == 1


def test_the_restored_step_is_not_written_again(folder):
    estimator(folder).train(input_fn, max_steps=2)
    before = {path: path.stat().st_mtime_ns for path in Path(folder).glob("model.ckpt-2.*")}
    listener = Listener()
    assert train(estimator(folder), listener, 4) == [3, 4]
    assert listener.steps("snapshot") == [4]
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_train_and_evaluate_in_turn_each_see_the_newest_step(bucket_dir):
    model = estimator(bucket_dir)
    model.train(input_fn, max_steps=1)  # Stock, so TensorFlow has a shorter state file cached.
    assert model.evaluate(input_fn, steps=1)["global_step"] == 1
    listener = Listener()
    for last in (2, 3):
        assert train(model, listener, last) == [last]
        assert model.evaluate(input_fn, steps=1)["global_step"] == last


def test_train_and_evaluate_evaluates_committed_steps(bucket_dir):
    model, evaluated = estimator(bucket_dir), []

    class Spy(tf.train.SessionRunHook):
        def end(self, session):
            evaluated.append(session.run(tf.train.get_global_step()))

    attach(model, Listener())
    result, _ = tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(input_fn, max_steps=4),
        tf.estimator.EvalSpec(input_fn, steps=1, hooks=[Spy()], throttle_secs=0),
    )
    assert (evaluated, result["global_step"]) == ([2, 4], 4)


def test_a_warm_start_is_saved_and_applies_only_once(tmp_path, folder):
    train(estimator(str(tmp_path / "pretrained")), Listener(), 5)
    model = estimator(folder, warm_start_from=str(tmp_path / "pretrained"))
    attach(model, Listener())
    for last in (1, 2):
        model.train(input_fn, max_steps=last)
        assert model.get_variable_value("w0")[0] == 5 + last


def test_the_graph_is_serialised_once_gains_no_op_and_imports_in_stock(folder, monkeypatch):
    serialisations, versions = [], []
    as_graph_def = tf.Graph.as_graph_def

    def counted(graph, *args, **kwargs):
        serialisations.append(graph)
        return as_graph_def(graph, *args, **kwargs)

    def note_version():
        versions.append(script.session.graph.version)

    model, script = estimator(folder), Script({1: note_version, 6: note_version})
    attach(model, Listener())
    with monkeypatch.context() as patch:
        patch.setattr(tf.Graph, "as_graph_def", counted)
        model.train(input_fn, [script], max_steps=6)
    assert len(serialisations) == 1
    assert versions[0] == versions[1]
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(f"{folder}/model.ckpt-6.meta").restore(
            session, f"{folder}/model.ckpt-6"
        )
        assert session.run("w0:0")[0] == 6
    graph = Path(folder, "graph.pbtxt").read_text()
    assert 'name: "w0"' in graph
    assert "tfckpt" not in graph


def test_graph_files_can_be_turned_off(folder):
    train(estimator(folder), Listener(save_graph=False), 2)
    assert not [name for name in os.listdir(folder) if name.endswith((".meta", ".pbtxt"))]
    assert_exact(folder, [0, 2])


def test_a_hooks_basename_and_padded_steps_are_kept(folder):
    def extra():
        saver = tf.train.Saver(pad_step_number=True, max_to_keep=1)
        hook = tf.train.CheckpointSaverHook(
            folder, save_steps=2, saver=saver, checkpoint_basename="net"
        )
        return {"training_hooks": [hook]}

    model = estimator(folder, counter_model(extra=extra))
    listener = attach(model, Listener())
    model.train(input_fn, max_steps=2)
    model.train(input_fn, max_steps=4)
    assert listener.steps("committed") == [0, 2, 4]
    assert [path.name for path in Path(folder).glob("*.index")] == ["net-00000004.index"]


def test_a_direct_call_of_the_saver_is_staged_before_it_returns(folder, tmp_path):
    listener, seen = Listener(), []
    (tmp_path / "best").mkdir()

    def call_saver():
        (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
        step = tf.train.get_global_step()
        saver.save(script.session, f"{folder}//model.ckpt", global_step=step, write_state=True)
        status = listener.status()
        seen.append(status.committed_step == 3 or status.staged_bytes > 0)
        saver.save(script.session, str(tmp_path / "best" / "model.ckpt"), global_step=step)

    script = Script({4: call_saver})
    train(estimator(folder, every=10), listener, 5, hooks=[script])
    assert seen == [True]
    assert listener.steps("committed") == [0, 3, 5]
    assert_exact(tmp_path / "best", [3])


def test_a_worker_that_is_not_the_chief_writes_nothing(folder, monkeypatch):
    server = tf.train.Server.create_local_server()
    address = server.target[len("grpc://") :]
    cluster = {"chief": ["localhost:1"], "worker": [address]}
    task = {"type": "worker", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    model_fn = own_hook(folder, "training_hooks")
    with tf.Graph().as_default(), tf.Session(server.target) as chief:
        tf.train.create_global_step()
        model_fn(None, None, "train", {})
        chief.run(tf.global_variables_initializer())
    model = estimator(folder, model_fn, session_config=tf.ConfigProto())
    script = Script()
    attach(model, Listener())
    model.train(input_fn, [script], max_steps=4)
    assert script.trained == [1, 2, 3, 4]
    assert not os.path.exists(folder)


def test_status_events_and_tensorboard_tell_the_same_story(folder):
    listener, during = Listener(), []

    def look():
        assert listener.wait()
        during.append(listener.status())

    train(estimator(folder, every=4), listener, 8, {7: look})
    assert (during[0].committed_step, during[0].pending_steps) == (4, ())
    assert during[0].steps_at_risk in (2, 3)  # A step reads the global step as it changes it.
    assert (listener.status().committed_step, listener.status().steps_at_risk) == (8, 0)
    last = [event for event in listener.events if event.kind == "committed"][-1]
    assert last.path == f"{folder}/model.ckpt-8"
    with pytest.raises(dataclasses.FrozenInstanceError):
        last.step = 9
    found = {tag[11:]: points for tag, points in scalars(folder).items() if "checkpoint/" in tag}
    assert set(found) == {
        *("pause_seconds", "upload_bytes_per_second", "retries", "queue_depth"),
        *("staged_bytes", "committed_step", "steps_at_risk"),
    }
    assert found["committed_step"][-1] == (8, 8)


def test_a_callback_may_read_the_commit_and_may_fail(folder, log):
    seen = []

    def on_event(event):
        if event.kind == "committed":
            seen.append(tf.train.load_variable(event.path, "global_step"))
            raise RuntimeError("a bug in the callback")

    train(estimator(folder), Listener(on_event=on_event), 4)
    assert seen == [0, 2, 4]
    assert "a bug in the callback" in log.text


def test_summaries_reach_the_folder_after_training_too(folder):
    hook = tf.train.StepCounterHook(every_n_steps=1, output_dir=f"{folder}/speed")
    train(estimator(folder), Listener(), 4, hooks=[hook])
    estimator(folder).train(input_fn, max_steps=6)
    assert [step for step, _ in scalars(folder)["loss"]][-2:] == [5, 6]
    assert scalars(f"{folder}/speed")["global_step/sec"]


def test_a_second_saver_hook_is_named_at_start(folder, tmp_path, log):
    hooks = [tf.train.CheckpointSaverHook(d, save_steps=2) for d in (folder, str(tmp_path / "b"))]
    train(estimator(folder), Listener(save_graph=False), 2, hooks=hooks)
    assert "A second CheckpointSaverHook writes straight to its folder" in log.text


def test_bare_gin_bindings_take_effect(tmp_path, folder, log):
    try:
        gin.parse_config(
            f"""
            StagedCheckpointListener.staging_dir = "{tmp_path}/by gin"
            StagedCheckpointListener.save_graph = False
            RetryPolicy.deadline = "12h"
            RateLimit.bytes_per_second = "1.5 GB/s"
            """
        )
        listener = StagedCheckpointListener()
        assert RateLimit().bytes_per_second == 1.5e9
    finally:
        gin.clear_config()
    assert listener._trainer._settings.retry.deadline == 12 * 3600
    train(estimator(folder), listener, 2)
    assert f"stage {tmp_path}/by gin/" in log.text
    assert not Path(folder, "graph.pbtxt").exists()


def test_a_session_at_another_step_than_the_restored_one_is_refused(folder):
    def resetting_the_step():
        return {"scaffold": tf.train.Scaffold(local_init_op=tf.train.get_global_step().assign(7))}

    train(estimator(folder), Listener(), 2)
    with pytest.raises(CheckpointError, match="starts at step 7"):
        train(estimator(folder, counter_model(extra=resetting_the_step)), Listener(), 60)
