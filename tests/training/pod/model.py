"""A plain TPUEstimator on the pretend TPU, with a `host_call` that writes summaries.

Every weight `wN` equals the step. `digest` depends on each batch so far and on their order.
Empty `addresses` mean a TPU VM, with everything in this process.
"""

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tests.training.cluster import resolver_for
from tests.training.pod import data, pretend_tpu  # noqa: F401
from tests.training.support import assert_exact

_PRIME = 1_000_003


def digest_after(steps):
    digest = 0
    for batch in range(steps):
        digest = (digest * 31 + batch) % _PRIME
    return digest


def write_scalar(logdir, step, batch):
    with tf2.summary.create_file_writer(logdir, max_queue=1).as_default():
        tf2.summary.scalar("batch", batch, step=step)
        return tf.summary.all_v2_summary_ops()


def tpu_estimator(
    addresses, model_dir, loop=2, every=4, keep=None, size=1000, host_call=write_scalar, hooks=()
):
    """`host_call(model_dir, step, batch)` runs on a worker for each step."""

    def model_fn(features, labels, mode, params):
        step, zeros = tf.train.get_global_step(), tf.zeros_initializer()
        digest = tf.get_variable("digest", [], tf.int64, zeros, trainable=False)
        updates = [digest.assign((digest * 31 + features[0]) % _PRIME)]
        hosts = [f"/job:worker/task:{number}" for number in range(len(addresses))]
        for number, host in enumerate(hosts or [""]):
            with tf.device(host):
                weight = tf.get_variable(f"w{number}", [size], initializer=zeros, trainable=False)
                updates.append(weight.assign_add(tf.ones([size])))
        with tf.control_dependencies(updates):
            new_step = step.assign_add(1).read_value()
        call = None
        if host_call:
            call = lambda s, b: host_call(model_dir, s[0], b[0]), [new_step[None], features[:1]]
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=new_step.op, host_call=call, training_hooks=hooks
        )

    return estimator_on(addresses, model_dir, model_fn, loop, every, keep)


def estimator_on(addresses, model_dir, model_fn, loop, every, keep=None, use_tpu=True, **sizes):
    """Configured as mesh configures it for T5."""
    session_config = tf.ConfigProto()
    session_config.graph_options.rewrite_options.disable_meta_optimizer = True
    broadcast = tf.estimator.tpu.InputPipelineConfig.BROADCAST
    config = tf.estimator.tpu.RunConfig(
        cluster=resolver_for(addresses),
        model_dir=model_dir,
        session_config=session_config,
        save_checkpoints_steps=every,
        save_checkpoints_secs=None,
        keep_checkpoint_max=keep,
        tpu_config=tf.estimator.tpu.TPUConfig(
            loop, num_cores_per_replica=1, per_host_input_for_training=broadcast
        ),
    )
    return tf.estimator.tpu.TPUEstimator(
        model_fn,
        config=config,
        use_tpu=use_tpu,
        train_batch_size=2 * (len(addresses) or 1),
        **sizes,
    )


def in_memory():
    return tf.data.Dataset.range(10**9)


def from_one_file():
    """Reads the bucket as each session starts, so that training goes on through an outage."""
    return tf.data.Dataset.range(tf.strings.to_number(tf.io.read_file(data.BATCH_COUNT), tf.int64))


def from_many_files():
    """Reads small files from the bucket one after another, so that an outage starves it."""

    def read(number):
        lines = tf.data.TextLineDataset(tf.gather(data.FILES, number % len(data.FILES)))
        first = number * data.LINES_IN_A_FILE
        return lines.map(lambda line: first + tf.strings.to_number(line, tf.int64))

    return in_memory().flat_map(read)


def batches(step_seconds=0, transform=None, source=in_memory):
    """An input function whose n-th batch is [n], comes from `source`, and takes that long."""

    def input_fn(params):
        numbers = source().batch(1, drop_remainder=True)
        if step_seconds:
            from tensorflow.python.data.experimental.ops.testing import sleep

            numbers = numbers.apply(sleep(int(step_seconds * 1e6)))
        return numbers.map(transform) if transform else numbers

    return input_fn


class Loops(tf.train.SessionRunHook):
    """Records the step at each loop's end, and runs `actions[n]` once, before a loop from n."""

    def __init__(self, actions=None):
        self.actions = dict(actions or {})
        self.ends = []
        self.starts_of_sessions = []

    def after_create_session(self, session, coord):
        self.starts_of_sessions.append(self._step(session))

    def before_run(self, run_context):
        self.actions.pop(self._step(run_context.session), lambda: None)()

    def after_run(self, run_context, run_values):
        self.ends.append(self._step(run_context.session))

    @staticmethod
    def _step(session):
        return session.run(tf.train.get_global_step())


def train(estimator, max_steps, actions=None, input_fn=None, hooks=(), **options):
    """With the input pipeline's state saved, unless other `hooks` are given."""
    input_fn = input_fn or batches(source=from_one_file)
    loops = Loops(actions)
    hooks = hooks or [tf.data.experimental.CheckpointInputPipelineHook(estimator)]
    estimator.train(input_fn, [loops, *hooks], max_steps=max_steps, **options)
    return loops


def assert_as_if_unbroken(model_dir, steps):
    assert_exact(model_dir, steps)
    for step in steps:
        digest = tf.train.load_variable(f"{model_dir}/model.ckpt-{step}", "digest")
        assert digest == digest_after(step), step


def summaries(logdir, tag="batch"):
    """As (step, value), in the order that TensorBoard reads them."""
    return [
        (event.step, float(tf.make_ndarray(value.tensor)))
        for path in sorted(tf.io.gfile.glob(f"{logdir}/events.out.tfevents.*"))
        for event in tf.train.summary_iterator(path)
        for value in event.summary.value
        if value.tag == tag
    ]
