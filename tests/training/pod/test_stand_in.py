"""The stand-in for a TPU VM, and its data in the bucket, behave as the other tests assume."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import OUTAGE, Listener, needs_short_retries

pytestmark = [pytest.mark.tensorflow, pytest.mark.tpu_vm]


@pytest.mark.oldest_stack
def test_a_tpu_vm_resumes_in_the_middle_of_its_files(tpu_vm, bucket_dir):
    input_fn = model.batches(source=model.from_many_files)
    for last in (7, 90):
        model.train(tpu_vm(Listener(), loop=10, every=10**6), last, input_fn=input_fn)
    model.assert_as_if_unbroken(bucket_dir, [0, 7, 90])


@needs_short_retries
def test_an_outage_starves_an_input_of_many_files(emulator):
    with tf.Graph().as_default(), tf.Session() as session:
        number = tf.data.make_one_shot_iterator(model.from_many_files()).get_next()
        assert [session.run(number) for _ in range(5)] == list(range(5))
        emulator.set_faults(OUTAGE)
        with pytest.raises(tf.errors.AbortedError, match="retry attempts failed"):
            [session.run(number) for _ in range(20)]
