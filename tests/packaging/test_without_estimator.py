"""On TensorFlow 2.16 and later."""

import sys
from pathlib import Path

import pytest

from tests.packaging.environment import run
from tfckpt_hooks import CheckpointError, StagedCheckpointListener

pytestmark = [pytest.mark.no_estimator, pytest.mark.tensorflow]

TFCKPT = Path(sys.executable).with_name("tfckpt")


def test_the_listener_says_that_estimator_is_gone_and_what_to_install():
    with pytest.raises(
        CheckpointError, match=r'Estimator is gone.*pip install "tensorflow.*<2.16"'
    ):
        StagedCheckpointListener()


def test_the_command_works(tmp_path):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.train.create_global_step().assign(7))
        tf.train.Saver().save(session, str(tmp_path / "run" / "model.ckpt"), global_step=7)

    assert "7" in run(TFCKPT, "ls", "run", cwd=tmp_path)
    run(TFCKPT, "verify", "run", cwd=tmp_path)
    assert Path(run(TFCKPT, "gin-path", cwd=tmp_path).strip()).is_file()
