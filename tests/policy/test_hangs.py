"""What a job learns of its own pace. It takes a look every 2 s."""

import pytest

from tfckpt_hooks.policy.hangs import Pace


def pace_after(*spells):
    """Each spell is its seconds, the seconds of a loop or None for no step, and what it is."""
    pace, now, step = Pace(0), 0, None
    for seconds, loop, doing in spells:
        for elapsed in range(2, seconds + 1, 2):
            now += 2
            step = (step or 0) + 1 if loop and elapsed % loop == 0 else step
            shown = None if doing == "restore" else step
            pace = pace.after(now, shown, doing in ("restore", "save"), doing == "excused")
    return now - pace.still_since, pace.patience


COMPILE, QUICK = (1200, None, "train"), (60, 4, "train")


@pytest.mark.parametrize(
    ("spells", "still", "patience"),
    [
        ([COMPILE], 1200, 1800),
        ([COMPILE, (8, 4, "train")], 0, 1800),  # Too few to learn from.
        ([COMPILE, QUICK, (100, None, "train")], 100, 180),
        ([COMPILE, (2400, 600, "train")], 0, 6000),
        ([QUICK, (60, 60, "train"), QUICK], 0, 600),
        ([QUICK, (900, None, "save"), (2, None, "train")], 902, 1800),
        ([QUICK, (900, None, "save"), QUICK], 0, 180),
        ([QUICK, (60, None, "restore"), COMPILE], 1260, 1800),
        ([QUICK, (7200, None, "excused"), (10, None, "train")], 10, 180),
        ([QUICK, (7200, None, "excused"), QUICK], 0, 180),
    ],
)
def test_patience_follows_the_steps_and_allows_for_what_is_slow(spells, still, patience):
    assert pace_after(*spells) == (still, patience)
