"""Mesh's masters serve as the snapshot, and nothing may write to them until they are staged."""

import threading

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import Listener, assert_exact, eventually
from tfckpt_hooks import attach
from tfckpt_hooks.training.snapshot.graph import SnapshotGraph

if tf.__version__.startswith("2.15."):
    pytest.skip("mesh does not import on this TensorFlow", allow_module_level=True)
mesh_model = pytest.importorskip("tests.training.pod.mesh_model")

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]


@pytest.fixture(autouse=True)
def graph_control_flow():
    """Mesh cannot make its slices inside a function."""
    tf.disable_control_flow_v2()
    yield
    tf.enable_control_flow_v2()


def hold_staging(monkeypatch, step, until):
    fill = SnapshotGraph.prepare

    def held(ops, pending, snapshot):
        eventually(lambda: snapshot.step != step or until(snapshot))
        fill(ops, pending, snapshot)

    monkeypatch.setattr(SnapshotGraph, "prepare", held)


def test_only_the_step_is_copied_and_training_on_changes_nothing(cluster, bucket_dir, monkeypatch):
    trained_on, copies = threading.Event(), []
    hold_staging(monkeypatch, 4, lambda snapshot: trained_on.is_set())

    def look():
        ops = tf.get_default_graph().get_operations()
        copies.extend(op for op in ops if op.type == "VariableV2" and "tfckpt/" in op.name)
        trained_on.set()

    estimator = mesh_model.mesh_estimator(cluster.addresses, bucket_dir)
    attach(estimator, Listener(route="direct"))
    estimator.train(model.batches(), [model.Loops({6: look})], max_steps=8)
    assert [op.outputs[0].dtype.base_dtype for op in copies] == [tf.int64]
    assert_exact(bucket_dir, [0, 4, 8])


@pytest.mark.full
def test_a_save_before_mesh_has_filled_the_slices_leaves_the_masters_alone(cluster, bucket_dir):
    class EarlySaver(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
            saver.save(session, f"{bucket_dir}/model.ckpt", tf.train.get_global_step())

    for max_steps in (4, 8):
        estimator = mesh_model.mesh_estimator(cluster.addresses, bucket_dir)
        attach(estimator, Listener())
        estimator.train(model.batches(), [EarlySaver()], max_steps=max_steps)
    assert_exact(bucket_dir, [0, 4, 8])


def test_whatever_writes_to_a_master_waits_until_it_is_staged(cluster, bucket_dir, monkeypatch):
    written = threading.Event()
    hold_staging(monkeypatch, 4, lambda snapshot: snapshot.awaited or written.is_set())

    class Meddler(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 6:
                tf.global_variables("w0:")[0].load([99] * 8, run_context.session)
                written.set()

    estimator = mesh_model.mesh_estimator(cluster.addresses, bucket_dir)
    attach(estimator, Listener())
    estimator.train(model.batches(), [Meddler()], max_steps=8)
    assert written.is_set()
    assert_exact(bucket_dir, [0, 4, 8])
