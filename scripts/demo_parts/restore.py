"""Restores the newest checkpoint of a model folder with TensorFlow alone, and prints its step."""

import sys

import tensorflow.compat.v1 as tf


def restore(model_dir):
    path = tf.train.latest_checkpoint(model_dir)
    if path is None:
        sys.exit(f"{model_dir} has no checkpoint")
    reader = tf.train.load_checkpoint(path)
    dtypes = reader.get_variable_to_dtype_map()
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {
            name: tf.Variable(tf.zeros(shape, dtypes[name]))
            for name, shape in reader.get_variable_to_shape_map().items()
        }
        tf.train.Saver(variables).restore(session, path)
        return session.run(variables["global_step"])


if __name__ == "__main__":
    step = restore(sys.argv[1])
    if "tfckpt_hooks" in sys.modules:
        sys.exit("tfckpt_hooks was imported, so this restore proves nothing")
    print(step)
