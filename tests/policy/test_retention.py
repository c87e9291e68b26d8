import pytest

from tfckpt_hooks.policy.retention import Retention, Verdict, apply_retention


@pytest.mark.parametrize(
    ("retention", "times", "pinned", "verdict"),
    [
        pytest.param(Retention(), [1, 2, 3], [], ([1, 2, 3], [], [], 0), id="keep all"),
        pytest.param(Retention(5), [], [], ([], [], [], 0), id="new run"),
        pytest.param(Retention(3), [1, 2, 3], [], ([1, 2, 3], [], [], 0), id="at the limit"),
        pytest.param(Retention(2), [1, 2, 3], [], ([2, 3], [], [1], 0), id="one over"),
        pytest.param(Retention(1), [1, 2, 3, 4], [], ([4], [], [1, 2, 3], 0), id="lowered"),
        pytest.param(Retention(1), [1, 2, 3], [1], ([1, 3], [], [2], 0), id="pin is extra"),
        pytest.param(Retention(1), [1, 2, 3], [3, 9], ([2, 3], [], [1], 0), id="newest pinned"),
        pytest.param(
            Retention(1, 10), [6, 12, 18, 20, 26], [], ([26], [12, 20], [6, 18], 20), id="grid"
        ),
        pytest.param(
            Retention(1, 10), [95, 96, 97, 98], [], ([98], [95], [96, 97], 90), id="long pause"
        ),
        pytest.param(Retention(1, 0), [1, 2, 3], [], ([3], [1, 2], [], 2), id="every 0 hours"),
    ],
)
def test_steps_are_sorted_into_listed_preserved_and_retired(retention, times, pinned, verdict):
    saved_at = [(time, time) for time in times]
    assert apply_retention(retention, saved_at, pinned, 0) == Verdict(*verdict)


def test_the_newest_step_stays_when_the_clock_went_backwards():
    verdict = apply_retention(Retention(1, 10), [(1, 500), (2, 400)], [], 600)
    assert verdict == Verdict([2], [], [1], 600)
