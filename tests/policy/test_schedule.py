import pytest

from tfckpt_hooks.policy.loops import LoopPlanner, advised_steps
from tfckpt_hooks.policy.schedule import SaveClock, SpareBudget


@pytest.mark.parametrize(("step", "commit"), [(0.1, 1), (5, 30), (40, 100), (5, 280)])
def test_a_timed_save_is_committed_within_its_interval(step, commit):
    clock = SaveClock(600)
    due = next(n * step for n in range(1, 10**5) if clock.is_due(n * step, 0, commit))
    assert 300 <= due <= 600 - commit
    assert not SaveClock(None).is_due(10**9, 0, 0)


def spares_taken(on_tpu, in_outage, step, pause, boundaries=1000):
    budget, now, taken = SpareBudget(on_tpu), 0, 0
    for _ in range(boundaries):
        now += step
        if budget.is_due(now, in_outage):
            budget.note_pause(now, now + pause)
            now, taken = now + pause, taken + 1
    return taken


@pytest.mark.parametrize(
    ("on_tpu", "in_outage", "step", "pause", "taken"),
    [
        (True, False, 0.5, 0.01, 1000),
        (True, False, 4, 0.5, 41),  # 0.5% of the time.
        (True, True, 4, 0.5, 1000),
        (False, False, 0.125, 0.0125, 51),
        (False, True, 0.125, 0.0125, 1000),
        (False, True, 0.125, 0.5, 26),  # 10%.
    ],
)
def test_spares_are_taken_as_often_as_they_are_cheap_or_needed(
    on_tpu, in_outage, step, pause, taken
):
    assert spares_taken(on_tpu, in_outage, step, pause) == pytest.approx(taken, abs=1)


@pytest.mark.parametrize(
    ("configured", "step_seconds", "advised"), [(100, 0.7, 5), (100, 0.3, 10), (97, 1, 1)]
)
def test_the_advised_loop_fits_and_divides_the_present_one(configured, step_seconds, advised):
    assert advised_steps(configured, step_seconds, shutdown_grace=25) == advised


def usual_pieces(planner, whole, seconds_of, gap):
    wholes = []
    for _ in range(30):
        pieces = []
        while sum(pieces) < whole:
            pieces.append(planner.next_steps(whole - sum(pieces)))
            planner.note_loop(pieces[-1], seconds_of(pieces[-1]), gap)
        wholes.append(pieces)
    return max(wholes, key=wholes.count)


@pytest.mark.parametrize(
    ("step", "start", "gap", "may_lengthen", "pieces"),
    [
        (0.01, 0.01, 0.01, True, [100]),
        (0.15, 0.01, 0.01, True, [25] * 4),
        (0.15, 0.05, 0.02, True, [50] * 2),  # 70 ms are 1% of 7 s.
        (0.15, 0, 0.07, True, [50] * 2),
        (0.15, 0.3, 0, True, [100]),
        (0.15, 0.05, 0.02, False, [25] * 4),
        (30, 0.1, 0.1, True, [1] * 100),
    ],
)
def test_loops_are_cut_to_five_seconds_unless_that_costs_over_a_hundredth(
    step, start, gap, may_lengthen, pieces
):
    planner = LoopPlanner(5, may_lengthen)
    assert usual_pieces(planner, 100, lambda steps: start + step * steps, gap) == pieces


def test_steps_that_are_fast_while_the_input_is_ahead_give_no_long_loop():
    planner, done, longest = LoopPlanner(5, True), 0, 0
    while done < 2000:
        steps = planner.next_steps(10**4 - done)
        seconds = sum(0.001 if done + step < 6 else 0.2 for step in range(steps))
        planner.note_loop(steps, seconds, 0.001)
        done, longest = done + steps, max(longest, seconds)
    assert 3 < longest <= 5


@pytest.mark.parametrize("slow_steps", [3, 5, 12, 30])
def test_a_slow_start_is_not_taken_for_the_cost_of_a_loop(slow_steps):
    planner, done, pieces = LoopPlanner(5, True), 0, []
    while done < 1000:
        pieces.append(planner.next_steps(200 - done % 200))
        seconds = sum(0.4 if done + step < slow_steps else 0.1 for step in range(pieces[-1]))
        planner.note_loop(pieces[-1], seconds, 0.005)
        done += pieces[-1]
    assert all(30 <= steps <= 50 for steps in pieces[-10:])
