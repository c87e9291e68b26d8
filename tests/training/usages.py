"""Ways to use an Estimator, and states to find its folder in, that work with stock TensorFlow.

Each is given a `Bench`, and returns what its hooks saw. The model's `w` grows by 1 in each step.
"""

import copy
import os
import pickle
import re

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.tpu.async_checkpoint import AsyncCheckpointSaverHook

from tests.training.support import input_fn


def model_fn(features, labels, mode, params):
    weight = tf.get_variable("w", [], initializer=tf.zeros_initializer())
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions={"w": weight[None]})
    with tf.control_dependencies([tf.assign_add(weight, params.get("gain", 1.0))]):
        train_op = tf.assign_add(tf.train.get_global_step(), 1)
    return tf.estimator.EstimatorSpec(
        mode,
        loss=tf.constant(0.0),
        train_op=train_op,
        eval_metric_ops={"w": tf.metrics.mean(weight)},
    )


class Bench:
    def __init__(self, folder, prepare):
        self.folder = folder
        self._prepare = prepare
        tf.io.gfile.makedirs(folder)

    def estimator(self, warm_start_from=None, model_fn=model_fn, **config):
        config = tf.estimator.RunConfig(self.folder, **{"save_checkpoints_steps": 10, **config})
        made = tf.estimator.Estimator(model_fn, config=config, warm_start_from=warm_start_from)
        self._prepare(made)
        return made

    def train(self, **options):
        return self.estimator().train(input_fn, **options)

    def save(self, name, w, step, number=None, **options):
        """As a script of the user's would, with a plain Saver."""
        path = os.path.join(self.folder, name)
        tf.io.gfile.makedirs(os.path.dirname(path))
        with tf.Graph().as_default(), tf.Session() as session:
            tf.Variable(float(w), name="w")
            tf.Variable(step, name="global_step", dtype=tf.int64)
            session.run(tf.global_variables_initializer())
            return tf.train.Saver().save(session, path, number, **options)

    def write_state(self, text):
        with tf.io.gfile.GFile(f"{self.folder}/checkpoint", "w") as file:
            file.write(text)

    def latest(self):
        path = tf.train.latest_checkpoint(self.folder)
        return [tf.train.load_variable(path, name).item() for name in ("global_step", "w")]

    def checkpoint_files(self):
        names = tf.io.gfile.listdir(self.folder)
        return sorted(name for name in names if re.search(r"\.(index|meta|data-.*)$", name))


def with_variable(**options):
    def extended(features, labels, mode, params):
        tf.get_variable(**{"name": "v", "shape": [2], "use_resource": False, **options})
        return model_fn(features, labels, mode, params)

    return extended


def error_type(call):
    with pytest.raises((tf.errors.OpError, ValueError)) as caught:
        call()
    return caught.type


class AfterSave(tf.train.CheckpointSaverListener):
    def __init__(self, look):
        self.look, self.saw = look, []

    def after_save(self, session, step):
        self.saw.append((int(step), self.look(session, step)))


class AtStep(tf.train.SessionRunHook):
    def __init__(self, step, action):
        self.step, self.action, self.saw = step, action, []

    def begin(self):
        self.saver = tf.train.Saver()

    def after_run(self, context, values):
        if context.session.run(tf.train.get_global_step()) == self.step:
            self.saw.append(self.action(self, context.session))


def evaluate_after_each_save(bench):
    model = bench.estimator()
    listener = AfterSave(lambda *_: model.evaluate(input_fn, steps=1))
    model.train(input_fn, max_steps=30, saving_listeners=[listener])
    assert [scores["w"] for _, scores in listener.saw] == [0, 10, 20, 30]
    return listener.saw


def read_and_export_after_each_save(bench):
    model = bench.estimator()
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"x": tf.constant([0.0])})

    def look(session, step):
        export = model.export_saved_model(f"{bench.folder}/export/{step}", receiver).decode()
        return bench.latest(), tf.train.load_variable(f"{export}/variables/variables", "w")

    listener = AfterSave(look)
    model.train(input_fn, max_steps=10, saving_listeners=[listener])
    return listener.saw


def read_what_a_direct_save_returns(bench):
    def save(hook, session):
        (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
        return tf.train.load_variable(saver.save(session, f"{bench.folder}/model.ckpt", 7), "w")

    hook = AtStep(7, save)
    bench.train(hooks=[hook], max_steps=12)
    return hook.saw


def average_the_weights_and_save_the_last_step_again(bench):
    class Averaging(tf.train.SessionRunHook):
        def begin(self):
            self.halve = tf.assign(tf.global_variables("w")[0], tf.global_variables("w")[0] / 2)

        def end(self, session):
            session.run(self.halve)
            tf.get_collection(tf.GraphKeys.SAVERS)[0].save(
                session, f"{bench.folder}/model.ckpt", 20
            )

    bench.train(hooks=[Averaging()], max_steps=20)
    bench.train(steps=1)
    assert bench.latest() == [21, 11]


def save_each_last_step_a_second_time(bench):
    class Again(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            self.saver, self.step = (
                tf.get_collection(tf.GraphKeys.SAVERS)[0],
                tf.train.get_global_step(),
            )

        def end(self, session):
            self.saver.save(session, f"{bench.folder}/model.ckpt", self.step)

    for _ in range(2):
        model = bench.estimator(save_checkpoints_steps=1, keep_checkpoint_max=3)
        model.train(input_fn, [Again()], steps=3)
    listed = tf.train.get_checkpoint_state(bench.folder).all_model_checkpoint_paths
    return [os.path.basename(path) for path in listed]


def number_a_direct_save_by_the_epoch(bench):
    def save(hook, session):
        (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
        return tf.train.load_variable(saver.save(session, f"{bench.folder}/model.ckpt", 1), "w")

    hook = AtStep(15, save)
    bench.train(hooks=[hook], max_steps=20)
    return hook.saw


def a_hook_looks_at_the_latest_checkpoint(bench):
    model = bench.estimator()
    hooks = [
        AtStep(11, lambda *_: bench.latest()),
        AtStep(21, lambda *_: model.evaluate(input_fn, steps=1)["w"]),
        AtStep(31, lambda *_: model.get_variable_value("global_step")),
    ]
    model.train(input_fn, hooks, max_steps=32)
    return [hook.saw for hook in hooks]


def a_saver_hook_of_ones_own_reads_each_save(bench):
    saw = []

    class Reading(tf.train.CheckpointSaverHook):
        def _save(self, session, step):
            super()._save(session, step)
            saw.append(tf.train.load_variable(f"{bench.folder}/model.ckpt-{step}", "w"))

    bench.train(hooks=[Reading(bench.folder, save_steps=10)], max_steps=20)
    return saw


def a_listener_is_named_like_its_base(bench):
    saw = []

    class CheckpointSaverListener(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            saw.append(tf.train.load_variable(f"{bench.folder}/model.ckpt-{step}", "w"))

    bench.train(saving_listeners=[CheckpointSaverListener()], max_steps=10)
    return saw


def pickle_the_config(bench):
    config = pickle.loads(pickle.dumps(bench.estimator().config))
    tf.estimator.Estimator(model_fn, config=config).train(input_fn, max_steps=1)


def read_a_flushed_summary(bench):
    def write_and_read(hook, session):
        writer = tf.summary.FileWriterCache.get(bench.folder)
        writer.add_summary(tf.Summary(value=[{"tag": "mine", "simple_value": 4}]), 5)
        writer.flush()
        paths = tf.io.gfile.glob(f"{bench.folder}/events*")
        events = (event for path in paths for event in tf.train.summary_iterator(path))
        return [e.step for e in events for value in e.summary.value if value.tag == "mine"]

    hook = AtStep(5, write_and_read)
    bench.train(hooks=[hook], max_steps=6)
    return hook.saw


def stop_early_after_a_first_evaluation(bench):
    model = bench.estimator()
    model.evaluate(input_fn, steps=1)
    stop = tf.estimator.experimental.stop_if_higher_hook(model, "w", 25, run_every_secs=1e-9)
    training = tf.estimator.TrainSpec(input_fn, max_steps=100, hooks=[stop])
    tf.estimator.train_and_evaluate(
        model, training, tf.estimator.EvalSpec(input_fn, 1, throttle_secs=0)
    )
    stopped_at = bench.latest()[0]
    assert stopped_at in (30, 31)  # Stock itself varies, so both go on to the same checkpoints.
    for last in (31, 40):
        model.train(input_fn, max_steps=last)


def two_saver_hooks(bench):
    for last in (30, 60):
        hooks = [
            tf.train.CheckpointSaverHook(bench.folder, save_steps=every, checkpoint_basename=name)
            for name, every in [("model.ckpt", 10), ("epoch.ckpt", 25)]
        ]
        bench.estimator(keep_checkpoint_max=None).train(input_fn, hooks, max_steps=last)
    return os.path.basename(tf.train.latest_checkpoint(bench.folder))


def a_hook_saves_under_a_later_number(bench):
    def save(hook, session):
        hook.saver.save(session, f"{bench.folder}/best.ckpt", 999)

    bench.train(hooks=[AtStep(15, save)], max_steps=30)


def steps_then_max_steps(bench):
    for options in [{"steps": 7}, {"max_steps": 12}, {"max_steps": 12}, {"steps": 1}]:
        bench.train(**options)


def a_deep_copy_trains_with_its_own_params(bench):
    other = copy.deepcopy(bench.estimator())
    other._params["gain"] = 2.0
    other.train(input_fn, max_steps=5)


def resume_with_a_changed_model(bench):
    def train(**change):
        return bench.estimator(model_fn=with_variable(**change)).train(input_fn, steps=1)

    train()
    changes = [{"name": "new"}, {"shape": [3]}, {"dtype": tf.float64}]
    return [error_type(lambda: train(**change)) for change in changes]  # noqa: B023


def resume_with_a_saver_that_reshapes(bench):
    def reshaping(features, labels, mode, params):
        spec = with_variable(shape=[1, 2])(features, labels, mode, params)
        return spec._replace(scaffold=tf.train.Scaffold(saver=tf.train.Saver(reshape=True)))

    for one in (with_variable(), reshaping):
        bench.estimator(model_fn=one).train(input_fn, steps=1)


def ask_for_checkpoints_that_are_not_there(bench):
    model, gone = bench.train(max_steps=1), f"{bench.folder}/model.ckpt-99"
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"x": tf.constant([0.0])})
    elsewhere = Bench(f"{bench.folder}/tuned", bench._prepare)
    calls = [
        lambda: model.evaluate(input_fn, 1, checkpoint_path=gone),
        lambda: next(model.predict(input_fn, checkpoint_path=gone)),
        lambda: model.export_saved_model(f"{bench.folder}/export", receiver, checkpoint_path=gone),
        lambda: elsewhere.estimator(warm_start_from=gone).train(input_fn, steps=1),
    ]
    return list(map(error_type, calls))


def mirror_the_variables(bench):
    def mirrored(features, labels, mode, params):
        weight = tf.get_variable("w", [], initializer=tf.zeros_initializer())
        step = tf.train.GradientDescentOptimizer(1).minimize(-weight, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=tf.identity(weight), train_op=step)

    for last in (5, 12):
        model = bench.estimator(
            model_fn=mirrored, train_distribute=tf.distribute.MirroredStrategy(["/cpu:0"])
        )
        model.train(lambda: tf.data.Dataset.from_tensors((0.0, 0.0)).repeat(), max_steps=last)


def save_nothing(bench):
    bench.train(max_steps=10)
    hook = AtStep(13, lambda *_: "reached")
    bench.estimator(save_checkpoints_steps=None, save_checkpoints_secs=None).train(
        input_fn, [hook], steps=3
    )
    return hook.saw


def save_asynchronously(bench):
    bench.train(hooks=[AsyncCheckpointSaverHook(bench.folder, save_steps=100)], max_steps=1)


def save_to_another_folder(bench):
    bench.train(max_steps=10)
    bench.train(hooks=[tf.train.CheckpointSaverHook(f"{bench.folder}/b", save_steps=5)], steps=5)
    return tf.train.load_variable(f"{bench.folder}/b", "w")


def two_savers_under_one_name(bench):
    class OwnSaver(tf.train.CheckpointSaverHook):
        def begin(self):
            self._saver = tf.train.Saver()
            super().begin()

    kinds = [(tf.train.CheckpointSaverHook, 10), (OwnSaver, 25)]
    bench.train(hooks=[kind(bench.folder, save_steps=n) for kind, n in kinds], max_steps=30)


def a_number_that_is_not_the_step(bench):
    bench.save("model.ckpt", w=100, step=0, number=500)
    bench.train(max_steps=20)
    bench.train(max_steps=25)
    return tf.train.load_variable(f"{bench.folder}/model.ckpt-500", "w")


def a_number_below_the_step(bench):
    bench.save("model.ckpt", w=100, step=50, number=3)
    bench.train(max_steps=20)
    bench.train(max_steps=55)


def pruned_into_the_folder(bench):
    bench.train(max_steps=30)
    bench.save("pruned.ckpt", w=1000, step=30)
    bench.train(steps=5)
    assert bench.latest() == [35, 1005]
    return tf.train.load_variable(f"{bench.folder}/model.ckpt-30", "w")


def pruned_at_an_earlier_step(bench):
    bench.train(max_steps=30)
    bench.save("pruned.ckpt", w=1000, step=5, number=5)
    bench.train(max_steps=12)
    bench.train(max_steps=22)


def a_step_replaced_in_place(bench):
    bench.train(max_steps=20)
    bench.save("model.ckpt", w=1000, step=20, number=20)
    bench.train(steps=1)


def the_state_file_names_a_namesake_in_a_subfolder(bench):
    bench.train(max_steps=20)
    bench.save("best/model.ckpt", w=1000, step=20, number=20)
    bench.write_state('model_checkpoint_path: "best/model.ckpt-20"\n')
    bench.train(steps=3)


def the_state_file_is_cut_down_to_an_earlier_step(bench):
    bench.train(max_steps=30)
    bench.write_state("model_checkpoint_path: 'model.' \"ckpt-10\"  # by hand\n")
    bench.train(steps=3)
    bench.train(steps=3)


def a_later_checkpoint_is_dropped_in(bench):
    bench.train(max_steps=10)
    bench.save("model.ckpt", w=1000, step=50, number=50, write_state=False)
    bench.train(max_steps=20)


def warm_start_from_a_neighbour(bench):
    path = bench.save("bert_model.ckpt", w=100, step=9000, write_state=False)
    for last in (5, 15):
        bench.estimator(warm_start_from=tf.estimator.WarmStartSettings(path, "w")).train(
            input_fn, max_steps=last
        )


USAGES = [
    evaluate_after_each_save,
    read_and_export_after_each_save,
    read_what_a_direct_save_returns,
    average_the_weights_and_save_the_last_step_again,
    save_each_last_step_a_second_time,
    number_a_direct_save_by_the_epoch,
    a_hook_looks_at_the_latest_checkpoint,
    a_saver_hook_of_ones_own_reads_each_save,
    a_listener_is_named_like_its_base,
    pickle_the_config,
    read_a_flushed_summary,
    stop_early_after_a_first_evaluation,
    two_saver_hooks,
    a_hook_saves_under_a_later_number,
    steps_then_max_steps,
    a_deep_copy_trains_with_its_own_params,
    resume_with_a_changed_model,
    resume_with_a_saver_that_reshapes,
    ask_for_checkpoints_that_are_not_there,
    mirror_the_variables,
]
LEFT_TO_STOCK = [
    save_nothing,
    save_asynchronously,
    save_to_another_folder,
    two_savers_under_one_name,
]
FOLDERS = [
    a_number_that_is_not_the_step,
    a_number_below_the_step,
    pruned_into_the_folder,
    pruned_at_an_earlier_step,
    a_step_replaced_in_place,
    the_state_file_names_a_namesake_in_a_subfolder,
    the_state_file_is_cut_down_to_an_earlier_step,
    a_later_checkpoint_is_dropped_in,
    warm_start_from_a_neighbour,
]
