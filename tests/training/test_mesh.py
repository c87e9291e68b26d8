"""Real mesh, laid out as on a TPU: masters spread over the hosts, and slices apart from them.

On a TPU, one run makes `iterations_per_loop` steps, mesh's hooks come after the summary hooks,
and TPUEstimator adds a graceful-shutdown hook. A CPU can show each of those.
"""

from types import SimpleNamespace

import gin.tf
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import session_support
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

from tests.training.support import OUTAGE, Listener, Script, assert_exact, input_fn, scalars
from tfckpt_hooks import attach

if tf.__version__.startswith("2.15."):
    pytest.skip("mesh does not import on this TensorFlow", allow_module_level=True)
mtf = pytest.importorskip("mesh_tensorflow")

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]

ITERATIONS_PER_LOOP = 3


def mesh_model(model_dir, devices, place):
    def model_fn(features, labels, mode, params):
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh", mtf.utils.BalancedVariablePlacer(devices))
        dtype = mtf.VariableDType(tf.bfloat16, tf.float32, tf.float32)
        shape = mtf.Shape([mtf.Dimension("split", 2 * len(devices))])
        updates = []
        for number in range(6):
            weight = mtf.get_variable(
                mesh, f"w{number}", shape, dtype, initializer=tf.zeros_initializer()
            )
            updates.append(mtf.assign(weight, weight + ITERATIONS_PER_LOOP))
        implementation = mtf.placement_mesh_impl.PlacementMeshImpl(
            [("all", len(devices))], [("split", "all")], devices
        )
        lowering = mtf.Lowering(graph, {mesh: implementation}, autostack=False)
        with tf.control_dependencies([lowering.lowered_operation(op) for op in updates]):
            train_op = tf.assign_add(tf.train.get_global_step(), ITERATIONS_PER_LOOP)
        saver = tf.train.Saver(tf.global_variables(), sharded=True, max_to_keep=None)
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        listeners = [mtf.MtfCheckpointSaverListener(lowering)]
        hooks = [
            mtf.MtfRestoreHook(lowering),
            tf.train.CheckpointSaverHook(model_dir, save_steps=6, saver=saver, listeners=listeners),
            gin.tf.GinConfigSaverHook(model_dir, include_step_in_filename=False),
        ]
        hooks[1]._set_steps_per_run(ITERATIONS_PER_LOOP)  # As TPUEstimator does for its own hook.
        return tf.estimator.EstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=train_op, **{place: hooks}
        )

    return model_fn


@pytest.mark.parametrize(
    ("place", "route"), [("training_hooks", "direct"), ("training_chief_hooks", "gather")]
)
@pytest.mark.full
def test_slices_reach_the_masters_before_the_snapshot_even_in_an_outage(
    cluster, bucket_dir, hidden_stage, emulator, place, route
):
    model = cluster.estimator(bucket_dir, mesh_model(bucket_dir, cluster.devices, place))
    attach(model, Listener(route=route, staging_dir=hidden_stage))
    script = Script({1: lambda: emulator.set_faults(OUTAGE), 16: lambda: emulator.set_faults(None)})
    model.train(input_fn, [script], max_steps=16)
    model.train(input_fn, [script], max_steps=19)

    assert script.trained == list(range(1, 21, ITERATIONS_PER_LOOP))
    assert_exact(bucket_dir, [0, 6, 12, 18, 21])
    assert len(emulator.names(f"{bucket_dir}/model.ckpt-21.data")) >= len(cluster.devices)
    assert b"tfckpt" not in emulator.read(f"{bucket_dir}/operative_config.gin")
    assert "gin/operative_config" in scalars(bucket_dir)


def test_the_graceful_shutdown_hook_saves_fresh_weights_before_it_resets_the_pod(
    cluster, bucket_dir, hidden_stage
):
    lame = iter([[], [], ["a worker"], [], []])

    class Shutdown(session_support.GracefulShutdownHook):
        def after_create_session(self, session, coord):
            """Only TPU hosts answer heartbeats."""
            self._heartbeat_supported = True
            self._workers = SimpleNamespace(lame_workers=lambda: next(lame))

    def reset(*_):
        raise session_support.CoordinatorResetError()

    model = cluster.estimator(bucket_dir, mesh_model(bucket_dir, cluster.devices, "training_hooks"))
    listener, script = attach(model, Listener(staging_dir=hidden_stage)), Script()
    # What TPUEstimator passes for a model that has a saver hook; 2.2 passes nothing.
    not_saver = tpu_estimator._NotSaver("") if hasattr(tpu_estimator, "_NotSaver") else None
    shutdown = Shutdown(f"{bucket_dir}/model.ckpt", not_saver, on_shutdown_hooks=[reset])
    model.train(input_fn, [script, shutdown], max_steps=10)

    assert script.trained == [1, 4, 7, 10]
    assert listener.steps("lost") == []
    assert_exact(bucket_dir, [0, 6, 9, 12])


@pytest.mark.full
def test_a_remote_variable_over_2_gib_is_gathered_and_restores_whole(cluster, folder):
    shape = [2**15 + 1, 2**14]

    def model_fn(features, labels, mode, params):
        with tf.device(cluster.devices[1]):
            rows = tf.cast(tf.range(shape[0]), tf.float32)[:, None]
            tf.Variable(lambda: tf.tile(rows, [1, shape[1]]), name="huge", use_resource=False)
        train_op = tf.assign_add(tf.train.get_global_step(), 1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op)

    cluster.estimator(folder, model_fn).train(input_fn, max_steps=1, saving_listeners=[Listener()])
    huge = tf.train.load_variable(folder, "huge")
    assert list(huge.shape) == shape
    assert np.array_equal(huge[:, -1], np.arange(shape[0]))
