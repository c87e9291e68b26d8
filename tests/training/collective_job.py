"""One task under MultiWorkerMirroredStrategy: collective_job.py MODEL_DIR MAX_STEPS."""

import sys

import tensorflow.compat.v1 as tf

from tfckpt_hooks import attach


def model_fn(features, labels, mode):
    weight = tf.get_variable("w", [], initializer=tf.zeros_initializer())
    step = tf.train.GradientDescentOptimizer(1).minimize(-weight, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=tf.identity(weight), train_op=step)


def input_fn():
    return tf.data.Dataset.from_tensors((0.0, 0.0)).repeat()


if __name__ == "__main__":
    strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
    config = tf.estimator.RunConfig(sys.argv[1], train_distribute=strategy)
    model = tf.estimator.Estimator(model_fn, config=config)
    attach(model)
    training = tf.estimator.TrainSpec(input_fn, int(sys.argv[2]))
    tf.estimator.train_and_evaluate(model, training, tf.estimator.EvalSpec(input_fn))
