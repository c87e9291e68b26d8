import pytest

from tfckpt_hooks import CheckpointError, Retention
from tfckpt_hooks.policy.retention import Facts, RetentionPlan, SaverRetention, apply_retention


def plan(retention, saved_at, pinned, last_preserved, timed=(), scores=None):
    """A step that has a score and is not in `saved_at` is on its way out."""
    listed, scores = {step for step, _ in saved_at}, scores or {}
    leaving = scores.keys() - listed
    facts = Facts(listed, leaving, leaving, set(pinned), set(timed), scores)
    return apply_retention(retention, facts, saved_at, last_preserved)


@pytest.mark.parametrize(
    ("retention", "times", "pinned", "verdict"),
    [
        pytest.param(SaverRetention(), [1, 2, 3], [], ([1, 2, 3], [], [], 0), id="keep all"),
        pytest.param(SaverRetention(5), [], [], ([], [], [], 0), id="new run"),
        pytest.param(SaverRetention(3), [1, 2, 3], [], ([1, 2, 3], [], [], 0), id="at the limit"),
        pytest.param(SaverRetention(2), [1, 2, 3], [], ([2, 3], [], [1], 0), id="one over"),
        pytest.param(SaverRetention(1), [1, 2, 3, 4], [], ([4], [], [1, 2, 3], 0), id="lowered"),
        pytest.param(SaverRetention(1), [1, 2, 3], [1], ([1, 3], [], [2], 0), id="pin is extra"),
        pytest.param(
            SaverRetention(1), [1, 2, 3], [3, 9], ([2, 3], [], [1], 0), id="newest pinned"
        ),
        pytest.param(
            SaverRetention(1, 10), [6, 12, 18, 20, 26], [], ([26], [12, 20], [6, 18], 20), id="grid"
        ),
        pytest.param(
            SaverRetention(1, 10), [95, 96, 97, 98], [], ([98], [95], [96, 97], 90), id="long pause"
        ),
        pytest.param(SaverRetention(1, 0), [1, 2, 3], [], ([3], [1, 2], [], 2), id="every 0 hours"),
    ],
)
def test_steps_are_sorted_into_listed_preserved_and_retired(retention, times, pinned, verdict):
    saved_at = [(time, time) for time in times]
    assert plan(retention, saved_at, pinned, 0) == RetentionPlan(*verdict)


def test_the_newest_step_stays_when_the_clock_went_backwards():
    verdict = plan(SaverRetention(1, 10), [(1, 500), (2, 400)], [], 600)
    assert verdict == RetentionPlan([2], [], [1], 600)


NAN = float("nan")
BEST_TWO = Retention(keep_best=2, metric="loss")


@pytest.mark.parametrize(
    ("rules", "timed", "scores", "verdict"),
    [
        pytest.param(Retention(2), [], {}, ([6], [2, 4], [1, 3, 5]), id="round"),
        pytest.param(None, [2, 5, 6], {}, ([4, 6], [], [1, 2, 3, 5]), id="timed"),
        pytest.param(None, [2, 5], {}, ([6], [], [1, 2, 3, 4, 5]), id="timed and passed"),
        pytest.param(
            BEST_TWO, [], {1: 3, 2: NAN, 3: 1, 4: 1, 5: 1}, ([3, 4, 6], [], [1, 2, 5]), id="best"
        ),
        pytest.param(BEST_TWO, [1, 2], {3: NAN}, ([4, 5, 6], [], [1, 2, 3]), id="unscored"),
        pytest.param(
            BEST_TWO,
            [],
            {0: 0, 1: 2, 2: 1, 3: 3, 4: 4, 5: 5},
            ([2, 6], [], [1, 3, 4, 5]),
            id="preserved",
        ),
    ],
)
def test_the_rules_add_to_the_last_one(rules, timed, scores, verdict):
    saved_at = [(step, 0) for step in range(1, 7)]
    assert plan(SaverRetention(1, rules=rules), saved_at, [], 0, timed, scores)[:3] == verdict


def test_a_timed_save_stays_the_latest_beside_a_later_step_with_a_score():
    retention = SaverRetention(1, rules=BEST_TWO)
    assert plan(retention, [(1, 0), (2, 0)], [], 0, [2], {9: 1}).listed == [1, 2]


def test_a_step_that_is_being_deleted_does_not_stand_for_its_hundred():
    retention = SaverRetention(1, rules=Retention(100, 1, "loss"))
    scores = {110: 5, 120: 4, 130: 3}
    assert plan(retention, [(120, 0), (130, 0)], [], 0, [], scores).preserved == [120]


@pytest.mark.parametrize(
    "wrong",
    [{"keep_best": 1}, {"keep_best": -1}, {"keep_every_steps": 0}, {"mode": "best"}, {"metric": 1}],
)
def test_rules_that_cannot_work_are_refused_by_name(wrong):
    with pytest.raises(CheckpointError, match=next(iter(wrong))):
        Retention(**wrong)
