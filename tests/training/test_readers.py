"""`evaluate` and `predict` never answer from fresh weights where a checkpoint may exist."""

import glob
import os
import shutil

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    Listener,
    counter_model,
    estimator,
    input_fn,
    needs_short_retries,
    quick_retry,
    scalars,
)
from tests.training.usages import Bench
from tfckpt_hooks import CheckpointError, attach, open_run
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow

READERS = {
    "predict": lambda model: next(model.predict(lambda: input_fn()[0]))["w"],
    "evaluate": lambda model: model.evaluate(input_fn, steps=1)["w"],
}


def attached(folder, **settings):
    return Bench(folder, lambda estimator: attach(estimator, Listener(**settings)))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_one_that_begins_in_an_outage_waits_and_takes_nothing_over(bucket_dir, emulator, read):
    model = attached(bucket_dir).train(max_steps=3)
    owner = emulator.read(f"{bucket_dir}/.tfckpt/owner")
    emulator.set_faults(FaultPlan(Fault("error", seconds=2)))
    assert (read(model), emulator.read(f"{bucket_dir}/.tfckpt/owner")) == (3, owner)


def test_it_gives_up_at_the_deadline(bucket_dir, emulator):
    model = attached(bucket_dir, retry=quick_retry(deadline=1)).estimator()
    emulator.set_faults(FaultPlan(Fault("error")))
    with pytest.raises(CheckpointError, match="HTTP 503"):
        READERS["predict"](model)


@pytest.mark.every_stack
def test_only_a_run_without_checkpoints_answers_from_fresh_weights(folder):
    bench = attached(folder)
    assert READERS["predict"](bench.estimator()) == 0
    bench.save("model.ckpt", w=5, step=5, number=5)
    assert READERS["predict"](bench.estimator()) == 5
    for state in ["", 'model_checkpoint_path: "gone"']:
        bench.write_state(state)
        with pytest.raises(CheckpointError, match="Pass a checkpoint_path"):
            READERS["predict"](bench.estimator())


def test_a_copy_waits_too_and_its_summaries_and_scores_outlast_an_outage(bucket_dir, emulator):
    class Outage(tf.train.SessionRunHook):
        def end(self, session):
            emulator.set_faults(FaultPlan(Fault("error", seconds=1.5)))

    model = attached(bucket_dir).train(max_steps=3)
    copy = tf.estimator.add_metrics(model, lambda predictions: {"one": tf.metrics.mean(1.0)})
    emulator.set_faults(FaultPlan(Fault("error", seconds=1)))
    assert copy.evaluate(input_fn, steps=1, hooks=[Outage()], name="dev")["w"] == 3
    assert scalars(f"{bucket_dir}/eval_dev")["w"] == [(3, 3)]
    with open_run(bucket_dir) as run:
        assert run.checkpoints()[-1].scores == {"dev/loss": 0, "dev/one": 1, "dev/w": 3}


@needs_short_retries
@pytest.mark.parametrize("name", ["", "/model.ckpt-3"])
@pytest.mark.parametrize("client", ["tensorflow", None])
def test_a_warm_start_waits_for_its_source(bucket_dir, emulator, name, client):
    source = f"{bucket_dir}-source"
    attached(source).train(max_steps=3)
    outage = Fault("error", name="-source", client=client, seconds=1)
    model = attached(bucket_dir).estimator(warm_start_from=source + name)
    emulator.set_faults(FaultPlan(outage))
    assert READERS["predict"](model) == 3
    emulator.set_faults(FaultPlan(outage))
    model.train(input_fn, max_steps=1)
    assert READERS["predict"](model) == 4


def serving_input():
    return tf.estimator.export.build_raw_serving_input_receiver_fn({"x": tf.constant([0.0])})()


def export_from_an_exporter(bench, path):
    class Exporter(tf.estimator.Exporter):
        name = "mine"

        def export(self, estimator, export_path, *_, **__):
            estimator.export_saved_model(export_path, serving_input, checkpoint_path=path)

    evaluation = tf.estimator.EvalSpec(input_fn, 1, exporters=Exporter(), throttle_secs=0)
    tf.estimator.train_and_evaluate(
        bench.estimator(), tf.estimator.TrainSpec(input_fn, 1), evaluation
    )


def restore_in_init_fn(bench, path):
    def scaffold():
        saver = tf.train.Saver()
        return {"scaffold": tf.train.Scaffold(init_fn=lambda _, run: saver.restore(run, path))}

    model = estimator(bench.folder, counter_model(extra=scaffold))
    bench._prepare(model)
    model.train(input_fn, max_steps=1)


MISTAKES = {
    "evaluate": lambda bench, path: bench.estimator().evaluate(input_fn, 1, checkpoint_path=path),
    "predict": lambda bench, path: next(
        bench.estimator().predict(lambda: 0.0, checkpoint_path=path)
    ),
    "export": lambda bench, path: bench.estimator().export_saved_model(
        f"{bench.folder}/out", serving_input, checkpoint_path=path
    ),
    "warm start": lambda bench, path: bench.estimator(warm_start_from=path).train(
        input_fn, steps=1
    ),
    "init_fn": restore_in_init_fn,
    "exporter": export_from_an_exporter,
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_checkpoint_that_is_not_there_gives_the_error_of_stock_at_once(bucket_dir, log, mistake):
    def error_type(bench):
        with pytest.raises((ValueError, tf.errors.OpError)) as caught:
            mistake(bench, f"{bucket_dir}/model.ckpt-99")
        return caught.type

    ours = attached(bucket_dir, retry=quick_retry(deadline=5))
    assert error_type(ours) is error_type(Bench(f"{bucket_dir}-stock", lambda estimator: None))
    assert "cannot" not in log.text


def test_the_error_for_a_missing_state_file_is_the_public_one(folder):
    bench = attached(folder)
    bench.save("model.ckpt", w=5, step=5, number=5)
    os.remove(f"{folder}/checkpoint")
    with pytest.raises(CheckpointError, match="it is missing") as caught:
        READERS["predict"](bench.estimator())
    assert isinstance(caught.value, ValueError)  # As is the error of a stock export.


@pytest.mark.parametrize("is_saved_anew", [False, True])
def test_evaluate_holds_its_checkpoint_and_scores_only_the_weights_that_it_read(
    folder, is_saved_anew
):
    bench, kept_for = attached(folder), []
    other = attached(f"{folder}-other")
    other.save("model.ckpt", w=7, step=3, number=3)

    class Meanwhile(tf.train.SessionRunHook):
        def end(self, session):
            kept_for.extend(run.checkpoints()[-1].kept_for)
            for path in glob.glob(f"{folder}-other/model.ckpt-3.*") if is_saved_anew else ():
                shutil.copy(path, folder)

    with open_run(folder) as run:
        assert bench.train(max_steps=3).evaluate(input_fn, steps=1, hooks=[Meanwhile()])["w"] == 3
        last = run.checkpoints()[-1]
    assert ("in use" in kept_for, "in use" in last.kept_for) == (True, False)
    assert last.scores.get("w") == (None if is_saved_anew else 3)


@pytest.mark.parametrize(
    ("split", "suffix", "name"),
    [("validation", None, "f1"), ("test", None, "test_eval/f1"), ("test", "b", "test_eval_b/f1")],
)
def test_t5s_scores_go_by_the_split_wherever_its_summaries_go(folder, split, suffix, name):
    t5 = pytest.importorskip("tfckpt_hooks.training.patches.t5")
    attached(folder).save("model.ckpt", w=5, step=5, number=5)

    def eval_model(dataset_split, model_dir, eval_summary_dir, eval_dir_suffix=None):
        with tf.Graph().as_default(), tf.summary.FileWriter(eval_summary_dir) as writer:
            writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="f1", simple_value=1)]), 5)

    handle = t5.through_reader(t5._evaluate, lambda *_: Listener()._trainer.reader)
    handle(eval_model, split, str(folder), f"{folder}/mine", suffix)
    with open_run(folder) as run:
        assert run.checkpoints()[-1].scores == {name: 1}
