"""Real mesh on the pretend TPU, laid out as T5 is: a slice for each core, and masters on hosts."""

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from tests.training.pod.model import estimator_on


def mesh_estimator(addresses, model_dir, loop=2, every=4, variables=6, size=8):
    """Every weight `wN` equals the step."""

    def model_fn(features, labels, mode, params):
        context = params["context"]
        hosts = [context.tpu_host_placement_function(host_id=n) for n in range(context.num_hosts)]
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh", mtf.utils.BalancedVariablePlacer(hosts))
        dtype = mtf.VariableDType(tf.bfloat16, tf.float32, tf.float32)
        shape, zeros = mtf.Shape([mtf.Dimension("width", size)]), tf.zeros_initializer()
        weights = [
            mtf.get_variable(mesh, f"w{number}", shape, dtype, initializer=zeros)
            for number in range(variables)
        ]
        updates = [mtf.assign(weight, weight + 1) for weight in weights]
        cores = mtf.simd_mesh_impl.SimdMeshImpl(
            [("batch", context.num_replicas)], [], None, context.device_assignment
        )
        lowering = mtf.Lowering(graph, {mesh: cores}, autostack=False)
        step = tf.assign_add(tf.train.get_global_step(), 1)
        train_op = tf.group(features, step, *map(lowering.lowered_operation, updates))
        with mtf.utils.outside_all_rewrites():
            saver = tf.train.Saver(tf.global_variables(), sharded=True, max_to_keep=None)
            tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
            listeners = [mtf.MtfCheckpointSaverListener(lowering)]
            hooks = [
                mtf.MtfRestoreHook(lowering),
                tf.train.CheckpointSaverHook(model_dir, None, every, saver, listeners=listeners),
            ]
            hooks[-1]._set_steps_per_run(loop)  # Or on 2.2 it notices each save a loop late.
            return tf.estimator.tpu.TPUEstimatorSpec(
                mode, loss=tf.constant(0.0), train_op=train_op, training_hooks=hooks
            )

    return estimator_on(addresses, model_dir, model_fn, loop, every=None)
