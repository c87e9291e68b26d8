"""Lets TPUEstimator's use_tpu=True branch run on CPUs; import it before the graph is built.

Only the device is replaced: the topology query, compilation, infeed, outfeed and cross-replica
sums. Replica 0 alone computes, so the mesh must be data-parallel. Hooks, feed threads, the error
rendezvous, mesh's SIMD slices and masters, and the placement of masters on hosts are the real ones.
The hosts are the workers of the session's cluster, or with `--tpu=local` this process.
"""

import contextlib
import os

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import device_assignment, tpu, tpu_feed, tpu_function
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow_estimator.python.estimator.tpu import tpu_context, tpu_estimator

from tests.training.pod import pretend_topology  # noqa: F401

OUTFEED_DEPTH = 64

# A step, its infeed and its outfeed each hold a thread. A TPU VM has dozens.
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "8")

_stock_with_mode = tpu_context._InternalTPUContext.with_mode
_job = None  # The job that has the TPU, in the graph being built. On a TPU VM it has no name.


@contextlib.contextmanager
def with_mode(self, mode):
    global _job
    with _stock_with_mode(self, mode) as context:
        if context._use_tpu:
            _job = context.master_job
        yield context


def first_host():
    return tf.device(f"/job:{_job or 'localhost'}/task:0/device:CPU:0")


def compile_and_shard(computation, inputs=None, num_shards=1, **_):
    graph, scope = tf.get_default_graph(), tf.get_variable_scope()
    older, was = len(graph.get_operations()), scope.use_resource
    scope.set_use_resource(True)
    with tpu_function.tpu_shard_context(num_shards), first_host():
        outputs = computation(*[shards[0] for shards in inputs])
    scope.set_use_resource(was)
    await_inputs(graph.get_operations()[older:])
    return tf.no_op(), tf.nest.flatten(outputs)


def await_inputs(ops):
    """A TPU starts once it has all its inputs. Here a step could overtake T5's learning rate."""
    entries = [op for op in ops if op.type == "Enter" and not op.inputs[0].op._control_flow_context]
    given = [op.inputs[0] for op in entries if op.get_attr("is_constant")]
    for entry in entries:
        if not entry.get_attr("is_constant"):
            entry._add_control_inputs([value.op for value in given if value.dtype != tf.resource])


def infeed(feed):
    with first_host():
        return tf.FIFOQueue(4, feed.types, feed.shapes, shared_name="infeed")


def enqueue(self, sharded_inputs, **_):
    self.types, self.shapes = zip(*((t.dtype, t.shape) for t in sharded_inputs[0]))
    self.set_configuration_from_sharded_input_tensors(sharded_inputs)
    return [infeed(self).enqueue(list(sharded_inputs[0]))]


def dequeue(self, tpu_device=0):
    values = infeed(self).dequeue()
    return values if isinstance(values, list) else [values]


def outfeed(dtypes, shapes):
    with first_host():
        return tf.FIFOQueue(OUTFEED_DEPTH, dtypes, shapes, shared_name="outfeed")


def send(tensors):
    return outfeed([t.dtype for t in tensors], [t.shape for t in tensors]).enqueue(tensors)


def receive(dtypes, shapes, device_ordinal):
    """Every replica reports what replica 0 sent."""
    sent = tf.get_collection("pretend_outfeed")
    if not sent:
        values = outfeed(dtypes, shapes).dequeue()
        sent = values if isinstance(values, list) else [values]
        for value in sent:
            tf.add_to_collection("pretend_outfeed", value)
    return sent


def core_device(self, replica=0, logical_core=0, job=None):
    return self.host_device(replica, logical_core, _job)


tpu_ops.outfeed_enqueue_tuple, tpu_ops.outfeed_dequeue_tuple = send, receive
tpu_context._InternalTPUContext.with_mode = with_mode
tpu.split_compile_and_shard = compile_and_shard
tf.tpu.initialize_system = tf.tpu.shutdown_system = lambda **_: tf.no_op()
tpu_feed.InfeedQueue.generate_enqueue_ops = enqueue
tpu_feed.InfeedQueue.generate_dequeue_op = dequeue
tpu_estimator._validate_tpu_training_graph = lambda ctx: None
tpu_ops.cross_replica_sum = lambda x, *_, **__: tf.identity(x)
tpu_ops.tpu_replicated_input = lambda values, name=None: tf.constant(values[0])
device_assignment.DeviceAssignment.tpu_device = core_device
