"""Promise 8 and the commit order, on the TPU branch."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.pod import model
from tests.training.support import OUTAGE, Listener, eventually, quick_retry, stored_steps
from tests.training.usages import AfterSave
from tfckpt_hooks import CheckpointError
from tfckpt_hooks.cli.main import run as tfckpt
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


def test_after_save_finds_its_own_step_and_the_state_file_is_an_order(tpu, bucket_dir, emulator):
    other = AfterSave(lambda *_: tf.train.load_variable(bucket_dir, "digest"))
    model.train(tpu(Listener(route="direct")), 8, saving_listeners=[other])
    assert other.saw == [(step, model.digest_after(step)) for step in (0, 4, 8)]

    for name in emulator.names(f"{bucket_dir}/model.ckpt-4."):
        url = f"gs://bucket/{name}"
        emulator.write(url.replace("model.ckpt-4", "chosen.ckpt-900"), emulator.read(url))
    emulator.write(
        f"{bucket_dir}/checkpoint", b'model_checkpoint_path: "chosen.ckpt-900"'.ljust(4096)
    )
    assert model.train(tpu(Listener(route="direct")), 6).starts_of_sessions == [4]
    assert tf.train.load_variable(bucket_dir, "digest") == model.digest_after(6)


@pytest.mark.full
def test_the_current_step_is_staged_before_the_job_stops_for_the_bucket(tpu, bucket_dir, emulator):
    listener = Listener(route="direct", retry=quick_retry(deadline=4))
    actions = {
        2: lambda: (listener.wait(), emulator.set_faults(OUTAGE)),
        4: lambda: eventually(lambda: listener.status().error),
    }
    with pytest.raises(CheckpointError, match="step 4 was not committed"):
        model.train(tpu(listener), 100, actions)
    emulator.set_faults(None)
    assert model.train(tpu(Listener()), 8).starts_of_sessions == [6]
    model.assert_as_if_unbroken(bucket_dir, [0, 4, 6, 8])


@pytest.mark.parametrize("by", ["gc", "hand"])
def test_shards_under_a_live_save_outlast_gc_and_their_loss_stops_nothing(
    tpu, bucket_dir, emulator, tmp_path, by
):
    listener = Listener(route="direct")

    def delete():
        eventually(lambda: 4 in listener.steps("staged"))
        if by == "gc":
            flags = ["--older-than", "0", "--yes", "--staging-dir", str(tmp_path)]
            assert tfckpt(["gc", bucket_dir, *flags]) == 0
        for name in emulator.names(f"{bucket_dir}/.tfckpt/parts/4-") if by == "hand" else ():
            emulator.delete(f"gs://bucket/{name}")
        emulator.set_faults(None)

    stuck = FaultPlan(Fault("error", operations=["compose"], name=r"ckpt-4\."))
    model.train(tpu(listener), 8, {2: lambda: emulator.set_faults(stuck), 4: delete})
    assert listener.steps("lost") == ([4] if by == "hand" else [])
    assert stored_steps(bucket_dir) == ([0, 8] if by == "hand" else [0, 4, 8])
