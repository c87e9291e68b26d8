"""How to test your own training's checkpoints with no cloud account.

usage: pytest examples/test_checkpointing.py
"""

import subprocess
import sys

import pytest
import tensorflow.compat.v1 as tf
import tpu_estimator

from tfckpt_hooks import StagedCheckpointListener
from tfckpt_hooks.testing import Fault, FaultPlan


def test_every_save_reaches_a_local_folder_bucket(tmp_path):
    bucket = str(tmp_path / "bucket")
    events = []
    listener = StagedCheckpointListener(staging_dir=tmp_path / "stage", on_event=events.append)

    tpu_estimator.train(bucket, listener)

    assert [event.step for event in events if event.kind == "committed"] == [0, 10, 20, 30]
    assert tf.train.load_variable(bucket, "slope") == pytest.approx(3, abs=0.01)


def test_a_refused_save_is_tried_again(gcs_emulator, tmp_path):
    gcs_emulator.set_faults(FaultPlan(Fault("error", name=r"ckpt-20\.index", times=2)))

    # In a process of its own, since TensorFlow reads its network settings only once.
    command = [sys.executable, tpu_estimator.__file__, "gs://bucket/run"]
    subprocess.run(gcs_emulator.command([*command, f"--staging_dir={tmp_path}"]), check=True)

    assert [request.status for request in gcs_emulator.requests()].count(503) == 2
    assert "run/model.ckpt-20.index" in gcs_emulator.names("gs://bucket/run/")
