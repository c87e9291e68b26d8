"""usage: outside_compilation.py MODEL_DIR stock|ours graph|functions hoisted|inner

A TPUEstimator that writes summaries under `tpu.outside_compilation`, and from a host_call. Its
loop and conditions are in the graph or in functions. Its writer is hoisted out of the TPU's
computation, as `tf.summary.create_file_writer` does it, or made inside.
"""

import sys

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from tensorflow.python.ops import summary_ops_v2 as contrib_summary

from tests.entry_points.programs import build_only  # noqa: F401


def main(model_dir, whose, control_flow, writer):
    (tf.enable_control_flow_v2 if control_flow == "functions" else tf.disable_control_flow_v2)()
    create_writer = (tf2.summary if writer == "hoisted" else contrib_summary).create_file_writer

    @tf.function(autograph=False)
    def in_function(value, step):
        tf2.summary.scalar("in_function", value, step)

    def summarize(value, step):
        step = tf.cast(step, tf.int64)
        with create_writer(model_dir).as_default(), tf2.summary.record_if(True):
            tf2.summary.scalar("always", value, step)
            in_function(value, step)
            with tf2.summary.record_if(tf.equal(step % 2, 0)):
                tf2.summary.scalar("sometimes", value, step)
        return value

    def host_call(values):
        with tf2.summary.create_file_writer(f"{model_dir}/host").as_default():
            return [tf2.summary.scalar("from_host", values[0], 0)]

    def model_fn(features, labels, mode, params):
        step = tf.train.get_global_step()
        weight = tf.get_variable("weight", [], initializer=tf.zeros_initializer())
        loss = tf.reduce_sum(features) * weight
        loss = tf.tpu.outside_compilation(summarize, loss, tf.cast(step, tf.int32))
        train_op = tf.group(weight.assign_add(tf.tpu.cross_replica_sum(loss)), step.assign_add(1))
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=train_op, host_call=(host_call, [loss[None]])
        )

    def input_fn(params):
        return tf.data.Dataset.from_tensors(tf.ones([params["batch_size"]])).repeat()

    config = tf.estimator.tpu.RunConfig(model_dir=model_dir)
    estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, train_batch_size=2)
    if whose == "ours":
        from tfckpt_hooks import StagedCheckpointListener, attach

        attach(estimator, StagedCheckpointListener())
    estimator.train(input_fn, max_steps=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
