"""Promise 8: the same weights as stock TensorFlow, or a refusal that names the choice."""

import re
import shlex

import pytest
import tensorflow.compat.v1 as tf

from tests.training import usages
from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    eventually,
    input_fn,
    needs_short_retries,
)
from tests.training.usages import AfterSave, Bench
from tfckpt_hooks import CheckpointError, attach
from tfckpt_hooks.cli.main import run as tfckpt
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


def attached(folder, **settings):
    return Bench(folder, lambda estimator: attach(estimator, Listener(**settings)))


def assert_same_as_stock(usage, stock_folder, folder):
    stock, ours = Bench(stock_folder, lambda estimator: None), attached(folder)
    assert (usage(ours), ours.latest()) == (usage(stock), stock.latest())
    assert ours.checkpoint_files() == stock.checkpoint_files()


def on_stacks(usage):
    """Those that lean on a patched internal run on every stack."""
    patched = re.search(
        "look|average|two_saver|stop_early|steps_then|changed_model", usage.__name__
    )
    return pytest.param(
        usage, id=usage.__name__, marks=[pytest.mark.every_stack] if patched else []
    )


@pytest.mark.parametrize("usage", [on_stacks(usage) for usage in usages.USAGES + usages.FOLDERS])
def test_in_a_folder(usage, tmp_path):
    assert_same_as_stock(usage, str(tmp_path / "stock"), str(tmp_path / "ours"))


@pytest.mark.parametrize("usage", usages.LEFT_TO_STOCK, ids=lambda f: f.__name__)
def test_what_cannot_be_taken_over_goes_the_stock_way_and_the_log_says_so(usage, tmp_path, log):
    assert_same_as_stock(usage, str(tmp_path / "stock"), str(tmp_path / "ours"))
    assert "saves and restores the stock way" in log.text


@pytest.mark.parametrize(
    "usage",
    [
        usages.evaluate_after_each_save,
        usages.two_saver_hooks,
        usages.pruned_into_the_folder,
        usages.a_hook_looks_at_the_latest_checkpoint,
    ],
    ids=lambda f: f.__name__,
)
@pytest.mark.full
def test_in_a_slow_bucket(usage, tmp_path, emulator, bucket_dir):
    emulator.set_faults(FaultPlan(latency=0.003))
    assert_same_as_stock(usage, str(tmp_path / "stock"), bucket_dir)


@pytest.mark.parametrize("setting", ["committed", "snapshot", "no after_save"])
def test_only_a_listener_that_acts_after_a_save_waits_for_it(bucket_dir, emulator, log, setting):
    ours = Listener(after_save="snapshot" if setting == "snapshot" else "committed")
    other = AfterSave(lambda *_: ours.status().committed_step)
    if setting == "no after_save":
        other = tf.train.CheckpointSaverListener()
    waits = setting == "committed"
    down = {5: lambda: emulator.set_faults(OUTAGE), 25: lambda: emulator.set_faults(None)}
    model = Bench(bucket_dir, lambda estimator: attach(estimator, ours)).estimator()
    model.train(input_fn, [Script({} if waits else down)], max_steps=30, saving_listeners=[other])
    assert log.text.count('set after_save="snapshot"') == waits
    assert not waits or other.saw == [(step, step) for step in (0, 10, 20, 30)]


def test_a_state_file_that_names_what_is_gone_is_refused_with_a_command_that_works(folder):
    bench = attached(folder)
    bench.train(max_steps=20)
    bench.write_state('model_checkpoint_path: "pruned.ckpt"\n')
    with pytest.raises(CheckpointError, match=r"names .*pruned\.ckpt, which cannot be") as refusal:
        bench.train(steps=1)
    assert tfckpt(shlex.split(str(refusal.value).rpartition("tfckpt ")[2])) == 0
    bench.train(steps=1)
    assert bench.latest() == [21, 21]


def test_a_checkpoint_without_a_state_file_in_a_new_folder_is_refused_with_both_choices(folder):
    bench = attached(folder)
    bench.save("model.ckpt", w=100, step=50, number=50, write_state=False)
    with pytest.raises(CheckpointError, match="use an empty model_dir") as refusal:
        bench.train(max_steps=20)
    assert tfckpt(shlex.split(str(refusal.value).rpartition("tfckpt ")[2])) == 0
    bench.train(steps=1)
    assert bench.latest() == [51, 101]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_v1_checkpoint_is_named_and_left_alone(folder, sharded, capsys):
    bench = attached(folder)
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable(7.0, name="w").initializer)
        tf.train.Saver(write_version=1, sharded=sharded).save(session, f"{folder}/model.ckpt", 5)
    before = set(tf.io.gfile.listdir(folder))
    with pytest.raises(CheckpointError, match="V1 format"):
        bench.train(steps=1)
    assert [tfckpt([*call, folder]) for call in (["ls"], ["verify"], ["repair", "--yes"])] == [
        0,
        1,
        0,
    ]
    assert capsys.readouterr().out.count("V1 format") >= 3
    assert set(tf.io.gfile.listdir(folder)) - {".tfckpt"} == before


def test_a_copy_made_by_add_metrics_is_still_attached(folder):
    listener = Listener()
    model = Bench(folder, lambda estimator: attach(estimator, listener)).estimator()
    tf.estimator.add_metrics(model, lambda labels: {}).train(input_fn, max_steps=10)
    assert listener.steps("committed") == [0, 10]


def test_an_estimator_that_only_shares_the_config_is_not_attached(folder):
    listener, config = Listener(), tf.estimator.RunConfig(folder, session_config=tf.ConfigProto())
    attach(tf.estimator.Estimator(usages.model_fn, config=config), listener)
    tf.estimator.Estimator(usages.model_fn, config=config).train(input_fn, max_steps=1)
    assert listener.events == []


@needs_short_retries
def test_a_bare_listener_on_tpuestimator_waits_for_a_bucket_that_is_down(bucket_dir, emulator):
    config = tf.estimator.tpu.RunConfig(model_dir=bucket_dir, save_checkpoints_steps=10)
    model = tf.estimator.tpu.TPUEstimator(
        usages.model_fn, config=config, use_tpu=False, train_batch_size=1
    )
    listener = Listener()
    emulator.set_faults(FaultPlan(Fault("error", seconds=5)))
    model.train(input_fn, max_steps=10, saving_listeners=[listener])
    eventually(lambda: listener.steps("committed") == [0, 10], 1)
    assert listener.status().retries
