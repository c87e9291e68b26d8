"""Fits a line with TPUEstimator, saving through the listener. Without --tpu it runs on the CPU.

usage: python examples/tpu_estimator.py MODEL_DIR [--tpu NAME] [--staging_dir FOLDER]
"""

import argparse

import tensorflow.compat.v1 as tf

from tfckpt_hooks import RateLimit, RetryPolicy, StagedCheckpointListener


def input_fn(params):
    x = tf.linspace(-1.0, 1.0, 64)
    examples = tf.data.Dataset.from_tensor_slices((x, 3 * x))
    return examples.repeat().batch(params["batch_size"], drop_remainder=True)


def model_fn(features, labels, mode, params):
    slope = tf.get_variable("slope", initializer=0.0, use_resource=True)
    loss = tf.reduce_mean(tf.square(slope * features - labels))
    optimizer = tf.train.GradientDescentOptimizer(0.5)
    if params["use_tpu"]:
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def train(model_dir, listener, tpu=None):
    config = tf.estimator.tpu.RunConfig(
        cluster=tf.distribute.cluster_resolver.TPUClusterResolver(tpu) if tpu else None,
        model_dir=model_dir,
        save_checkpoints_steps=10,
    )
    estimator = tf.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=bool(tpu), train_batch_size=64
    )
    estimator.train(input_fn, max_steps=30, saving_listeners=[listener])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir", help="gs://BUCKET/FOLDER, or a local folder")
    parser.add_argument("--tpu")
    parser.add_argument("--staging_dir")
    arguments = parser.parse_args()

    listener = StagedCheckpointListener(
        staging_dir=arguments.staging_dir,
        retry=RetryPolicy(deadline="12h"),
        rate=RateLimit(bytes_per_second="200 MB/s"),
    )
    train(arguments.model_dir, listener, arguments.tpu)
    print("Newest committed step:", listener.status().committed_step)


if __name__ == "__main__":
    main()
