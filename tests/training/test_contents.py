"""Our checkpoints against stock ones of the same state."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.ops.lookup_ops import MutableHashTable

from tests.training.support import Listener, assert_exact, counter_model, estimator, input_fn, train
from tfckpt_hooks import CheckpointError
from tfckpt_hooks.formats.index import parse_index

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]


def every_kind():
    numbers = np.arange(24).reshape(2, 3, 4)
    dtypes = "bfloat16 float16 float64 int8 uint8 int16 int32 int64 bool complex64"
    for resource in (False, True):
        with tf.variable_scope(f"resource_{resource}", use_resource=resource):
            for dtype in dtypes.split():
                tf.get_variable(dtype, initializer=tf.cast(numbers, dtype), trainable=False)
            tf.get_variable("scalar", initializer=2.5)
            tf.get_variable("empty", [0, 3])
            tf.get_variable("word", initializer=b"\0\xff", trainable=False)
            tf.get_variable("words", initializer=[["", "é" * 200], ["a", "b"]], trainable=False)
            split = tf.fixed_size_partitioner(3)
            values = tf.random_normal_initializer(seed=1)
            tf.get_variable("split", [200, 2], initializer=values, partitioner=split)
    insert = MutableHashTable(tf.string, tf.int64, -1, name="table").insert(["k"], np.int64([7]))
    return {"scaffold": tf.train.Scaffold(init_fn=lambda _, session: session.run(insert))}


def own_var_list():
    kept = tf.get_variable("kept", initializer=[1.0, 2.0])
    names = {"renamed": kept, "global_step": tf.train.get_global_step()}
    return {"scaffold": tf.train.Scaffold(saver=tf.train.Saver(names))}


def on_two_devices(**options):
    """With a Saver as GPT-Neo's if it is `sharded`, and a plain one if not."""

    def extra():
        with tf.device(lambda op: f"/cpu:{int('part_1' in op.name or 'word' in op.name)}"):
            more = every_kind()
        saver = tf.train.Saver(**options)
        return {"scaffold": tf.train.Scaffold(saver=saver, copy_from_scaffold=more["scaffold"])}

    return extra


def shards(folder, step=2):
    """The bytes of each data file, by its name."""
    return {path.name: path.read_bytes() for path in Path(folder).glob(f"*-{step}.data*")}


def contents(prefix):
    """Read by stock TensorFlow, plus each stored entry but for its offset, and the files' names."""
    reader = tf.train.NewCheckpointReader(prefix)
    dtypes = reader.get_variable_to_dtype_map()
    with tf.Graph().as_default(), tf.Session() as session:
        names = sorted(dtypes)
        tensors = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            dtypes=[dtypes[name] for name in names],
        )
        values = [np.asarray(value).tolist() for value in session.run(tensors)]
    entries = parse_index(Path(f"{prefix}.index").read_bytes()).entries
    placeless = {
        key: entry._replace(offset=0, slices=sorted(entry.slices)) for key, entry in entries.items()
    }
    files = sorted(path.name for path in Path(prefix).parent.glob(f"{Path(prefix).name}.*"))
    return dtypes, reader.get_variable_to_shape_map(), values, placeless, files


@pytest.mark.parametrize(
    ("extra", "route", "snapshot", "shard_count"),
    [
        (every_kind, "local", False, 1),
        (every_kind, "gather", False, 1),
        (own_var_list, "local", True, 1),
        (own_var_list, "gather", True, 1),
        (on_two_devices(sharded=True), "local", True, 3),
        (on_two_devices(sharded=True), "gather", True, 3),
        (on_two_devices(sharded=False), "local", True, 1),
    ],
)
def test_file_names_shapes_dtypes_and_bytes_equal_a_stock_save(
    tmp_path, extra, route, snapshot, shard_count
):
    # So that small tensors are cut into pieces, and slices land in different segments.
    small = {"gathered_piece": 700, "least_staged_segment": 900}
    model_fn = counter_model(extra=extra)
    config = {"session_config": tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)}
    stock, ours = (
        estimator(str(tmp_path / name), model_fn, **config) for name in ("stock", "ours")
    )
    stock.train(input_fn, max_steps=2)
    train(ours, Listener(small, route=route, snapshot=snapshot), 2)

    assert contents(f"{tmp_path}/ours/model.ckpt-2") == contents(f"{tmp_path}/stock/model.ckpt-2")
    assert shards(ours.model_dir) == shards(stock.model_dir)
    assert len(shards(ours.model_dir)) == shard_count


def test_the_inputs_state_has_the_files_of_stock(tmp_path):
    def two_iterators():
        for device in ("", "/cpu:0"):
            with tf.device(device):
                tf.data.make_one_shot_iterator(tf.data.Dataset.range(9))

    def files(name, listeners):
        model = estimator(str(tmp_path / name), counter_model(extra=two_iterators))
        for steps in (2, 4):
            hook = tf.data.experimental.CheckpointInputPipelineHook(model)
            model.train(input_fn, [hook], max_steps=steps, saving_listeners=listeners())
        return sorted(path.name for path in (tmp_path / name).glob("*-4.[di]*"))

    assert files("ours", lambda: [Listener()]) == files("stock", list)


def with_iterator():
    iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(100))
    saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
    seen = with_iterator.seen

    class Reader(tf.train.SessionRunHook):
        element = iterator.get_next()

        def before_run(self, run_context):
            return tf.train.SessionRunArgs(self.element)

        def after_run(self, run_context, run_values):
            seen.append(run_values.results)

    return {"training_hooks": [Reader()]}


def test_an_iterator_is_saved_and_resumes_where_it_was(folder):
    with_iterator.seen = []
    model = estimator(folder, counter_model(extra=with_iterator))
    train(model, Listener(), 3)
    train(model, Listener(), 5)
    assert with_iterator.seen == [0, 1, 2, 3, 4]


def test_an_iterator_that_cannot_be_fetched_is_refused_by_name_before_step_one(folder):
    with_iterator.seen = []
    with pytest.raises(CheckpointError, match=r"OneShotIterator.*cannot be fetched"):
        train(estimator(folder, counter_model(extra=with_iterator)), Listener(route="gather"), 3)
    assert with_iterator.seen == []


@pytest.mark.parametrize("route", ["local", "gather"])
def test_each_checkpoint_is_of_one_step_though_training_runs_on(folder, route):
    model = estimator(folder, counter_model(size=2_000_000, devices=[""] * 6), every=3)
    train(model, Listener(route=route), 9)
    assert_exact(folder, [0, 3, 6, 9])


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize(
    ("route", "snapshot"), [("local", False), ("gather", True), ("direct", True)]
)
def test_a_variable_that_outgrows_its_declared_shape_is_saved_and_resumed_whole(
    bucket_dir, use_resource, route, snapshot
):
    def model_fn(features, labels, mode, params):
        seen = tf.Variable(
            [0.0], name="seen", use_resource=use_resource, validate_shape=not use_resource
        )
        longer = tf.py_func(lambda old: np.append(old, np.float32(7)), [seen], tf.float32)
        grow = seen.assign(longer) if use_resource else tf.assign(seen, longer, False)
        with tf.control_dependencies([grow]):
            return counter_model()(features, labels, mode, params)

    # TensorFlow itself cannot restore a longer value to a variable that is no resource.
    for last in (2, 4) if use_resource else (2,):
        train(estimator(bucket_dir, model_fn), Listener(route=route, snapshot=snapshot), last)
        saved = tf.train.load_variable(f"{bucket_dir}/model.ckpt-{last}", "seen")
        assert saved.tolist() == [0] + [7] * last
