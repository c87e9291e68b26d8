"""The parallel restore gives what stock's gives, and is not stopped by the bucket."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model as pod
from tests.training.support import (
    HOSTS_READ,
    OUTAGE,
    Listener,
    counter_model,
    estimator,
    eventually,
    heal_when,
    input_fn,
    needs_short_retries,
    quick_retry,
    train,
)
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow

MIB = 2**20
NUMBERS = "float16 bfloat16 float32 float64 int8 uint8 int16 int32 int64 complex64 bool"
DATA = r"\.data-"


def zoo(seed, shape=(7, 3), dtype=tf.float32, parts=3, extra=False):
    """A model_fn with every kind of variable. It predicts their values."""

    def model_fn(features, labels, mode):
        rng, made = np.random.RandomState(seed), {}

        def add(name, values, dtype, **options):
            start = tf.cast(values, dtype) if dtype != tf.string else tf.constant(values)
            made[name] = tf.Variable(start, name=name, trainable=False, **options)

        for name in NUMBERS.split():
            add(name, rng.randint(0, 2 if name == "bool" else 99, [5, 41]), name, use_resource=True)
        made["unsigned"] = tf.Variable(
            np.uint64([2**63 + seed]), trainable=False, use_resource=True, name="unsigned"
        )
        add("plain", rng.rand(*shape), dtype, use_resource=False)
        add("scalar", rng.rand(), tf.float32)
        add("empty", np.zeros([0, 4]), tf.float32)
        add("text", [f"seed {seed}", ""], tf.string, use_resource=True)
        made["large"] = tf.Variable(tf.random.stateless_uniform([17 * MIB // 4 + 3], [seed, 0]))
        made["cut"] = tf.get_variable(
            "cut",
            [4, 9],
            initializer=tf.random_uniform_initializer(seed=seed),
            partitioner=tf.fixed_size_partitioner(parts, axis=1),
        )
        if extra:
            add("extra", 1, tf.float32)
        values = {name: tf.convert_to_tensor(one)[None] for name, one in made.items()}
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, values, tf.constant(0.0), step)

    return model_fn


def predict(model):
    return next(model.predict(lambda: input_fn()[0]))


def attached(model_dir, model_fn=None, listener=None, **options):
    model = estimator(model_dir, model_fn, **options)
    attach(model, listener or Listener())
    return model


def assert_same(ours, stock):
    assert ours.keys() == stock.keys()
    for name in stock:
        mine, theirs = np.asarray(ours[name]), np.asarray(stock[name])
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), name
        assert np.array_equal(mine, theirs), name


def data_reads(emulator):
    reads = [r for r in emulator.requests() if r.operation == "read" and ".data-" in r.name]
    return [r for r in reads if r.status < 300]


@pytest.fixture
def stock_run(bucket_dir, emulator):
    estimator(bucket_dir, zoo(1)).train(input_fn, max_steps=1)
    stock = predict(estimator(bucket_dir, zoo(2)))
    emulator.requests(clear=True)
    return stock


@pytest.mark.every_stack
def test_every_kind_of_variable_that_stock_saved_comes_back_as_with_stock(
    bucket_dir, stock_run, log
):
    assert_same(predict(attached(bucket_dir, zoo(2))), stock_run)
    assert f"Restored {bucket_dir}/model.ckpt-1: 17.0 MiB in 21 tensors" in log.text

    warm = attached(f"{bucket_dir}-warm", zoo(3), warm_start_from=bucket_dir)
    log.clear()
    warm.train(input_fn, max_steps=1)
    assert f"Restored {bucket_dir}/model.ckpt-1" in log.text
    for name, key in [("large", "Variable"), ("cut", "cut")]:
        assert np.array_equal(warm.get_variable_value(key), stock_run[name])

    log.clear()
    assert_same(predict(attached(bucket_dir, zoo(2, parts=2))), stock_run)
    assert f"Restored {bucket_dir}/model.ckpt-1: 17.0 MiB in 20 tensors" in log.text


def test_a_changed_model_or_a_wrong_path_gives_the_error_of_stock(bucket_dir, stock_run):
    def error_of(make, path=None, **change):
        with pytest.raises((tf.errors.OpError, ValueError)) as caught:
            next(make(bucket_dir, zoo(2, **change)).predict(lambda: 0.0, checkpoint_path=path))
        return type(caught.value), str(caught.value)

    for change, words in [
        ({"shape": (3, 7)}, "Assign requires shapes of both tensors to match"),
        ({"dtype": tf.float64}, "expected dtype double does not equal original dtype float"),
        ({"extra": True}, "Key extra not found in checkpoint"),
        ({"path": f"{bucket_dir}/model.ckpt-9"}, "is not a valid checkpoint"),
    ]:
        ours, stock = error_of(attached, **change), error_of(estimator, **change)
        assert ours[0] is stock[0]
        assert words in ours[1] and words in stock[1]


def test_a_bad_read_is_repeated_alone_and_real_damage_is_named(bucket_dir, emulator, monkeypatch):
    model = attached(bucket_dir, counter_of(3 * MIB))
    model.train(input_fn, max_steps=2)
    emulator.requests(clear=True)
    emulator.set_faults(FaultPlan(Fault("error", operations=["read"], name=DATA, times=2)))
    stock_read, flips = GcsStore.read, [b"x"]

    def read(store, info, start, end):
        data = stock_read(store, info, start, end)
        return flips.pop() + data[1:] if flips and start > 20 * MIB else data

    monkeypatch.setattr(GcsStore, "read", read)
    assert model.evaluate(input_fn, steps=1)["sum"] == 2 * 2 * 3 * MIB
    assert 36 * MIB <= sum(read.bytes_out for read in data_reads(emulator)) < 37 * MIB
    emulator.set_faults(None)
    shard = f"{bucket_dir}/model.ckpt-2.data-00000-of-00001"
    data = emulator.read(shard)
    emulator.write(shard, data[:-1] + b"\1")
    with pytest.raises(CheckpointError, match=r"Tensor w1 in \S+ is damaged.*tfckpt verify"):
        model.evaluate(input_fn, steps=1)


def counter_of(size):
    def model_fn(features, labels, mode):
        weights = [tf.Variable(tf.zeros([size]), name=f"w{number}") for number in range(2)]
        step = tf.group(
            tf.train.get_global_step().assign_add(1), *(w.assign(w + 1) for w in weights)
        )
        total = tf.reduce_sum(tf.cast(weights, tf.float64))
        metrics = {"sum": (total, tf.no_op())}
        return tf.estimator.EstimatorSpec(mode, None, tf.constant(0.0), step, metrics)

    return model_fn


def test_a_step_that_is_still_staged_is_not_downloaded(bucket_dir, emulator, log):
    listener = Listener(retry=quick_retry(deadline=1))
    down = {2: lambda: (listener.wait(), emulator.set_faults(OUTAGE))}
    with pytest.raises(CheckpointError):
        train(estimator(bucket_dir, counter_of(8 * MIB + 1)), listener, 2, down)
    emulator.set_faults(None)
    emulator.requests(clear=True)
    model = attached(bucket_dir, counter_of(8 * MIB + 1))  # Its shard has two segments.
    model.train(input_fn, max_steps=3)
    assert f"Restored {bucket_dir}/model.ckpt-2" in log.text
    assert sum(read.bytes_out for read in data_reads(emulator)) < 10_000
    assert np.all(model.get_variable_value("w1") == 3)


@pytest.mark.every_stack
@pytest.mark.parametrize("reader", ["client", "hosts"])
def test_a_pod_resumes_from_a_stock_run(tpu, bucket_dir, emulator, log, reader):
    listener = Listener(HOSTS_READ if reader == "hosts" else {})
    no_hook = [tf.train.SessionRunHook()]
    pod.train(tpu(None, size=MIB // 4, host_call=None), 2, hooks=no_hook)
    emulator.requests(clear=True)
    pod.train(tpu(listener, size=MIB // 4, host_call=None), 4, hooks=no_hook)
    reads = [read for read in data_reads(emulator) if read.bytes_out > 10_000]
    assert {read.client == "tensorflow" for read in reads} == {reader == "hosts"}
    assert reader == "hosts" or sum(read.bytes_out for read in reads) < 3.1 * MIB
    assert f"Restored {bucket_dir}/model.ckpt-2" in log.text
    assert np.all(tf.train.load_variable(bucket_dir, "w2") == 4)


@needs_short_retries
def test_a_hosts_failed_read_is_repeated_alone(tpu, bucket_dir, emulator, log):
    no_hook, listener = [tf.train.SessionRunHook()], Listener(HOSTS_READ)
    pod.train(tpu(Listener(route="direct"), host_call=None), 2, hooks=no_hook)
    emulator.requests(clear=True)
    last, other = (f"model.ckpt-2.data-0000{number}-of-00004" for number in (3, 2))
    emulator.set_faults(FaultPlan(Fault("error", client="tensorflow", name=last)))
    heal_when(emulator, lambda: listener.status().retries >= 2)
    pod.train(tpu(listener, host_call=None), 4, hooks=no_hook)
    assert "on a host" in listener.events[0].message
    assert sum(read.name.endswith(other) for read in data_reads(emulator)) == 1
    assert np.all(tf.train.load_variable(bucket_dir, "w2") == 4)


@needs_short_retries
def test_a_listing_that_fails_once_is_no_missing_checkpoint(bucket_dir, emulator):
    model = attached(bucket_dir, counter_of(1), Listener(HOSTS_READ))
    model.train(input_fn, max_steps=1)
    for times in (3, 4, 5):  # With one of these, TensorFlow gives up just as the bucket heals.
        fault = Fault("error", client="tensorflow", operations=["list"], times=times)
        emulator.set_faults(FaultPlan(fault))
        assert model.evaluate(input_fn, steps=1)["sum"] == 2


def test_a_checkpoint_that_is_deleted_between_sessions_is_not_waited_for(bucket_dir, emulator):
    class Preempted(tf.train.SessionRunHook):
        def before_run(self, context):
            for name in emulator.names(f"{bucket_dir}/model.ckpt-1."):
                emulator.delete(f"gs://bucket/{name}")
            raise tf.errors.AbortedError(None, None, "preempted")

    model = attached(bucket_dir, counter_of(1), Listener(retry=quick_retry(deadline=5)))
    model.train(input_fn, max_steps=1)
    with pytest.raises(ValueError, match="not a valid checkpoint"):
        model.evaluate(input_fn, steps=1, hooks=[Preempted()])


def test_a_checkpoint_that_goes_during_its_restore_is_not_found(bucket_dir, emulator):
    model = attached(bucket_dir, counter_of(1))
    model.train(input_fn, max_steps=1)
    emulator.set_faults(FaultPlan(Fault("error", status=404, operations=["read"], name=DATA)))
    with pytest.raises(tf.errors.NotFoundError):
        model.evaluate(input_fn, steps=1, checkpoint_path=f"{bucket_dir}/model.ckpt-1")


@pytest.mark.every_stack
@pytest.mark.parametrize("reader", ["client", "hosts"])
def test_a_failed_restore_leaves_no_buffers_on_a_worker(bucket_dir, emulator, reader):
    listener = Listener(HOSTS_READ if reader == "hosts" else {})
    estimator(bucket_dir, counter_of(1000)).train(input_fn, max_steps=1)
    shard = f"{bucket_dir}/model.ckpt-1.data-00000-of-00001"
    emulator.write(shard, emulator.read(shard)[:-1] + b"\1")
    worker, graphs = tf.train.Server.create_local_server(), []

    class Noting(tf.train.SessionRunHook):
        def begin(self):
            graphs.append(tf.get_default_graph())

    model = attached(bucket_dir, counter_of(1000), listener)
    model._config._evaluation_master = worker.target
    with pytest.raises(CheckpointError, match="tfckpt verify"):
        model.evaluate(input_fn, 1, [Noting()], checkpoint_path=f"{bucket_dir}/model.ckpt-1")
    maps = [op for op in graphs[0].get_operations() if op.type == "MapStage"]
    with tf.Graph().as_default(), tf.Session(worker.target) as session:
        stores = ({name: op.get_attr(name) for name in ("dtypes", "shared_name")} for op in maps)
        assert set(session.run([tf.raw_ops.MapSize(**store) for store in stores])) == {0}


def test_a_failed_restore_closes_its_session_before_the_garbage_collector_does(
    bucket_dir, monkeypatch
):
    made, stock = [], tf.Session.__init__
    monkeypatch.setattr(
        tf.Session, "__init__", lambda s, *a, **k: made.append(s) or stock(s, *a, **k)
    )
    train(estimator(bucket_dir), Listener(), 1)
    changed = estimator(bucket_dir, counter_model(size=7))
    attach(changed, Listener())
    made.clear()
    with pytest.raises(tf.errors.InvalidArgumentError):
        changed.evaluate(input_fn, 1)
    eventually(lambda: made and all(session._closed for session in made), 10)


def test_a_read_that_another_op_waits_for_is_left_to_tensorflow(bucket_dir):
    def model_fn(features, labels, mode):
        (read,) = tf.raw_ops.RestoreV2(
            prefix=f"{bucket_dir}/model.ckpt-1",
            tensor_names=["w0"],
            shape_and_slices=[""],
            dtypes=[tf.float32],
        )
        with tf.control_dependencies([read]):
            start = tf.reshape(read, [1])
        return tf.estimator.EstimatorSpec(mode, {"w": tf.identity(tf.Variable(start))})

    estimator(bucket_dir, counter_of(1)).train(input_fn, max_steps=1)
    assert predict(attached(f"{bucket_dir}-new", model_fn)) == {"w": 1}


def test_an_export_holds_none_of_our_ops(bucket_dir, emulator, stock_run, tmp_path):
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"x": tf.constant([0.0])})
    path = attached(bucket_dir, zoo(2)).export_saved_model(str(tmp_path), receiver).decode()
    assert "tensorflow" not in {read.client for read in data_reads(emulator)}
    exported = tf.train.load_variable(f"{path}/variables/variables", "Variable")
    assert np.array_equal(exported, stock_run["large"])
    assert b"tfckpt" not in tf.io.gfile.GFile(f"{path}/saved_model.pb", "rb").read()
