import pytest
import tensorflow.compat.v1 as tf

from tests.entry_points.programs.counter import model_fn
from tfckpt_hooks import attach

pytestmark = pytest.mark.tensorflow


def test_a_job_whose_listener_evaluates_says_so_and_is_not_taken_for_hung(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path / "run"))
    listener, seen = attach(estimator), []

    def data():
        seen.append(listener._trainer.job.progress.activity)
        return tf.zeros([])

    class Evaluate(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            estimator.evaluate(data, steps=1)

    estimator.train(data, max_steps=2, saving_listeners=[Evaluate()])
    assert seen == ["startup", "evaluating", "evaluating"]
