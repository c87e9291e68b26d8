"""A bundle that the open-source Saver never writes restores as with stock."""

import pytest
import tensorflow.compat.v1 as tf

from tests.formats.odd_bundles import BIG_ENDIAN, PREFIX, UNDERSTOOD, VALUES
from tests.training.support import Listener, estimator, input_fn
from tfckpt_hooks import attach

pytestmark = pytest.mark.tensorflow


def model_fn(features, labels, mode):
    made = {name: tf.get_variable(name, [len(values)]) for name, values in VALUES.items()}
    scaffold = tf.train.Scaffold(  # The checkpoint has no global step.
        saver=tf.train.Saver(made),
        ready_for_local_init_op=tf.constant([], tf.string),
        local_init_op=tf.train.get_global_step().initializer,
    )
    values = {name: tf.convert_to_tensor(one)[None] for name, one in made.items()}
    return tf.estimator.EstimatorSpec(mode, values, scaffold=scaffold)


@pytest.mark.parametrize(
    ("files", "is_parallel"),
    [(UNDERSTOOD["snappy"], True), (UNDERSTOOD["aligned"], True), (BIG_ENDIAN, False)],
    ids=["snappy", "aligned", "big-endian"],
)
def test_it_predicts_the_stored_values(bucket_dir, emulator, log, files, is_parallel):
    for name, data in files.items():
        emulator.write(f"{bucket_dir}/{name}", data)
    model = estimator(bucket_dir, model_fn)
    attach(model, Listener())
    predicted = next(model.predict(lambda: input_fn()[0]))
    assert {name: values.tolist() for name, values in predicted.items()} == VALUES
    assert (f"Restored {bucket_dir}/{PREFIX}" in log.text) == is_parallel
