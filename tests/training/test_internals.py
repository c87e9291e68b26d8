"""Set-ups that the reach into TensorFlow must serve, or refuse."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import Listener, assert_exact, counter_model, estimator, input_fn, train
from tfckpt_hooks import CheckpointError, attach

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]


def test_a_plain_monitored_session_works_and_is_left_as_it_was(folder):
    with tf.Graph().as_default():
        tf.train.create_global_step()
        train_op = counter_model()(None, None, "train", {}).train_op
        saver = tf.train.Saver()
        hook = tf.train.CheckpointSaverHook(
            folder, save_steps=2, saver=saver, listeners=[Listener()]
        )
        with tf.train.MonitoredTrainingSession(
            checkpoint_dir=folder, chief_only_hooks=[hook], save_checkpoint_secs=0
        ) as session:
            for _ in range(3):
                session.run(train_op)
    assert_exact(folder, [0, 2, 3])
    assert "save" not in vars(saver)
    assert "after_create_session" not in vars(hook)


def test_a_hook_that_fails_to_start_leaves_the_stage_free(folder):
    class Broken(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(estimator(folder), Listener(), 2, hooks=[Broken()])
    assert train(estimator(folder), Listener(), 2) == [1, 2]


def test_tpu_estimator_cannot_swallow_the_loss_of_the_last_save(folder):
    class Preempted(tf.train.CheckpointSaverListener):
        def before_save(self, session, step):
            if step == 3:
                raise tf.errors.UnavailableError(None, None, "preempted")

    config = tf.estimator.tpu.RunConfig(model_dir=folder, save_checkpoints_steps=2)
    model = tf.estimator.tpu.TPUEstimator(
        counter_model(), config=config, use_tpu=False, train_batch_size=1
    )
    with pytest.raises(CheckpointError, match="newest committed step is 2"):
        model.train(input_fn, max_steps=3, saving_listeners=[Listener(), Preempted()])


def test_what_cannot_work_is_refused_with_a_remedy(folder):
    model = estimator(folder)
    with pytest.raises(CheckpointError, match="Pass only one"):
        model.train(input_fn, max_steps=1, saving_listeners=[Listener(), Listener()])
    with pytest.raises(CheckpointError, match="saving_listeners"):
        Listener().begin()
    with pytest.raises(CheckpointError, match="needs an Estimator"):
        attach(Listener())


@pytest.mark.parametrize(
    "setting",
    [
        {"route": "fast"},
        {"snapshot": "False"},
        {"max_staged_bytes": "plenty"},
        {"when_full": "drop"},
        {"shutdown_grace": -1},
        {"retire_grace": "soon"},
        {"staging_dir": "gs://bucket/stage"},
        {"on_event": "print"},
        {"retry": 3},
        {"max_loop_time": 0},
    ],
)
def test_nonsense_names_the_setting(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))}"):
        Listener(**setting)
