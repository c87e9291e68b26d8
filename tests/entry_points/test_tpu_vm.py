"""What a user of a TPU VM gets from one gin file and no settings."""

import pytest

from tests.entry_points.interruptions import go_through
from tests.entry_points.tiny_t5 import OLD_T5, OURS, needs_t5, steps_committed

pytestmark = [pytest.mark.tensorflow, pytest.mark.tpu_vm, needs_t5]


@pytest.mark.skipif(OLD_T5, reason="its TensorFlow is older than TPU VMs")
def test_t5_goes_through_an_outage_a_shutdown_and_the_loss_of_its_machine(
    emulator, launcher, model_dir, tmp_path
):
    story = go_through(launcher, emulator, model_dir, [OURS], tmp_path / "disk")
    first, second, _ = story.outputs

    assert "infeed thread has died" in first
    assert (story.outage.hung, story.outage.steps_redone) == (False, 0)

    stopped_at = story.after_shutdown.latest_step
    assert story.shutdown.exit_status == 143
    assert story.shutdown.resumed_at == stopped_at == max(steps_committed(first))
    assert story.shutdown.steps_redone == 0

    assert story.loss.resumed_at == max([stopped_at, *steps_committed(second)])
    assert (story.exit_status, story.at_end.latest_step) == (0, story.last_step)
    weights = {**story.after_shutdown.weights, **story.at_end.weights}
    assert len({weights[step] for step in (0, stopped_at, story.last_step)}) == 3
