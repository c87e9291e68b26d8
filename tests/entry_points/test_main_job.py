import pytest

from tests.entry_points.main_job import assert_nothing_was_lost, train_through_outage
from tests.entry_points.tiny_t5 import OURS, needs_t5

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack, needs_t5]


def test_t5_keeps_every_step_and_checkpoint_through_a_total_outage(
    emulator, launcher, model_dir, tmp_path
):
    output = train_through_outage(emulator, model_dir, OURS, tmp_path)
    assert_nothing_was_lost(output, emulator, launcher, model_dir)
