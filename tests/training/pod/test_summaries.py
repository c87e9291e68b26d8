"""Summaries that the graph writes itself come out as stock TensorFlow would have written them."""

import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from tensorflow.python.ops import summary_ops_v2 as contrib_summary

from tests.training.pod import model
from tests.training.support import OUTAGE, Listener
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


def every_kind(folder, step, batch):
    value, raw = tf.cast(batch, tf.float32), tf.Summary(value=[{"tag": "raw", "simple_value": 2}])
    with tf2.summary.create_file_writer(f"{folder}/new").as_default():
        tf2.summary.scalar("scalar", value, step)
        tf2.summary.histogram("histogram", [value, 7], step)
        with tf2.summary.record_if(tf.equal(step % 2, 0)):
            tf2.summary.text("text", tf.as_string(batch), step)
        tf2.summary.experimental.write_raw_pb(tf.constant([raw.SerializeToString()]), step)
    old = contrib_summary.create_file_writer(f"{folder}/old")
    with old.as_default(), contrib_summary.always_record_summaries():
        contrib_summary.scalar("scalar", value, step=step)
        contrib_summary.scalar("unsqueezed", [value, 7], step=step[None])
        contrib_summary.histogram("histogram", [value, 7], step=step)
        contrib_summary.image("image", tf.fill([2, 3, 3, 1], value), max_images=1, step=step)
        contrib_summary.audio("audio", tf.fill([1, 8, 1], value / 9), 100.0, 1, step=step)
        contrib_summary.generic("generic", [batch, 2], step=step)
        event = tf.Event(step=77, summary=tf.Summary(value=[{"tag": "event", "simple_value": 1}]))
        imported = contrib_summary.import_event(event.SerializeToString())
        return [*tf.summary.all_v2_summary_ops(), imported, old.flush()]


def recorded(folder):
    values = [
        (event.step, value.tag, value.SerializeToString())
        for path in tf.io.gfile.glob(f"{folder}/events.out.tfevents.*")
        for event in tf.train.summary_iterator(path)
        for value in event.summary.value
    ]
    return sorted(values)


@pytest.mark.oldest_stack
@pytest.mark.parametrize("functional_conditions", [False, True])
def test_every_kind_of_summary_equals_stock(cluster, bucket_dir, emulator, functional_conditions):
    """Under `record_if`, a writing op is in a branch of the graph or in a function."""

    def host_call(*arguments):
        was = tf.control_flow_v2_enabled()
        switches = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
        switches[functional_conditions]()
        try:
            return every_kind(*arguments)
        finally:
            switches[was]()

    for name, listeners in [("stock", []), ("ours", [Listener()])]:
        estimator = model.tpu_estimator(
            cluster.addresses, f"{bucket_dir}/{name}", host_call=host_call
        )
        estimator.train(model.batches(), max_steps=4, saving_listeners=listeners)
    for folder, count in [("new", 3 * 4 + 2), ("old", 7 * 4)]:
        ours = recorded(f"{bucket_dir}/ours/{folder}")
        assert len(ours) == count
        assert ours == recorded(f"{bucket_dir}/stock/{folder}")
    by_workers = [r.name for r in emulator.requests() if r.client == "tensorflow" and r.bytes_in]
    assert not [name for name in by_workers if "/ours/new/" in name or "/ours/old/" in name]


def test_a_folder_that_is_elsewhere_or_computed_gets_its_summaries_after_an_outage(
    tpu, bucket_dir, emulator
):
    def host_call(folder, *rest):
        model.write_scalar(tf.strings.join([folder, "/", "computed"]), *rest)
        return model.write_scalar(f"{folder}-logs", *rest)

    estimator = tpu(Listener(), host_call=host_call)
    actions = {2: lambda: emulator.set_faults(OUTAGE), 6: lambda: emulator.set_faults(None)}
    assert model.train(estimator, 8, actions).starts_of_sessions == [0]
    for folder in ("-logs", "/computed"):
        assert model.summaries(bucket_dir + folder) == [(n + 1, n) for n in range(8)]


@pytest.mark.full
def test_summaries_that_cannot_be_sent_are_dropped_with_a_warning(tpu, bucket_dir, emulator, log):
    emulator.set_faults(FaultPlan(Fault("error", status=403, name="-logs/")))

    def host_call(folder, *rest):
        return model.write_scalar(f"{folder}-logs", *rest)

    model.train(tpu(Listener(), host_call=host_call), 4)
    assert f"Summaries for {bucket_dir}-logs not sent yet are dropped" in log.text
    model.assert_as_if_unbroken(bucket_dir, [0, 4])


def test_a_host_call_on_the_cpu_branch_survives_an_outage_too(bucket_dir, emulator):
    def model_fn(features, labels, mode, params):
        step = tf.train.get_global_step().assign_add(1).read_value()
        call = lambda steps: model.write_scalar(bucket_dir, steps[0], steps[0]), [step[None]]
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=step.op, host_call=call
        )

    config = tf.estimator.tpu.RunConfig(model_dir=bucket_dir, save_checkpoints_steps=10)
    estimator = tf.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=False, train_batch_size=1
    )
    loops = model.Loops(
        {0: lambda: emulator.set_faults(OUTAGE), 5: lambda: emulator.set_faults(None)}
    )
    estimator.train(model.batches(), [loops], max_steps=6, saving_listeners=[Listener()])
    assert model.summaries(bucket_dir) == [(n, n) for n in range(1, 7)]


@pytest.mark.full
def test_a_computed_folder_of_another_scheme_is_left_to_tensorflows_writer(tpu_vm, bucket_dir):
    logdir = bucket_dir.replace("gs://", "ram://")

    def host_call(folder, *rest):
        return model.write_scalar(tf.strings.join([logdir, ""]), *rest)

    model.train(tpu_vm(Listener(), host_call=host_call), 4)
    (name,) = tf.io.gfile.glob(f"{logdir}/*")
    assert tf.io.gfile.GFile(name, "rb").read().count(b"batch") == 4
