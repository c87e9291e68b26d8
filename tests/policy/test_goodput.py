"""The accounts of runs that are told as stories, with steps of one second."""

import random

import pytest

from tfckpt_hooks.policy.advice import best_change
from tfckpt_hooks.policy.goodput import LOSSES, JobLog, Span, account


def job(launched, step, *story, ending="finished", **more):
    """Starts for 20 s and restores for 5. The story has numbers of steps, and other spans."""
    now, first = launched + 25, step
    spans = [Span(now, step, {"startup": 20, "restore": 5}, resumes=True)]
    for part in story:
        parts = [{"training": 10, "steps": 10}] * (part // 10) if isinstance(part, int) else [part]
        for seconds in map(dict, parts):
            steps, failing = seconds.pop("steps", 0), seconds.pop("failing", 0)
            resumes, commit = seconds.pop("resumes", None), seconds.pop("commit", None)
            now += seconds.pop("missing", 0) + sum(seconds.values())
            step = step + steps if resumes is None else resumes
            longest = seconds.get("training", 0) - max(0, steps - 1)
            commits = [] if commit is None else [(now, commit)]
            spans.append(Span(now, step, seconds, failing, longest, resumes is not None, commits))
    return JobLog(launched, launched + 15, first, spans, ending, **more)


def saves(pause, times, steps=50):
    return [
        {"training": steps, "steps": steps, "saving": pause, "commit": steps * number}
        for number in range(1, times + 1)
    ]


ONCE, TWICE = {"startup": 20, "restore": 5}, {"startup": 40, "restore": 10}
STORIES = {
    "a clean run": ([job(0, 0, 100, {"ending": 3})], {"kept": 100, "saving": 3, **ONCE}),
    "the first step compiles": (
        [job(0, 0, {"training": 301, "steps": 1}, 100)],
        {"kept": 101, "startup": 320, "restore": 5},
    ),
    "a shutdown": (
        [job(0, 0, 100, {"saving": 2}, ending="stopped"), job(200, 100, 50)],
        {"kept": 150, "saving": 2, "down": 73, **TWICE},
    ),
    "a kill": (
        [job(0, 0, 100, ending="killed", unheard=2), job(200, 65, 50)],
        {"kept": 115, "redone": 35, "unknown": 2, "down": 73, **TWICE},
    ),
    "a lost machine that committed after its last note": (
        [job(0, 0, 100, ending="killed", unheard=15), job(200, 110, 50)],
        {"kept": 160, "unknown": 5, "down": 60, **TWICE},
    ),
    "a kill, and then a job whose journal is lost": (
        [job(0, 0, 100, ending="killed", unheard=15), job(1200, 1100, 50)],
        {"kept": 150, "unknown": 1075, **TWICE},
    ),
    "and that was in the middle of those steps": (
        [job(0, 0, 100, {"training": 6}, ending="killed"), job(200, 110, 50)],
        {"kept": 160, "down": 65, **TWICE},
    ),
    "a hang that is killed": (
        [job(0, 0, 100, {"training": 600}, ending="killed"), job(725, 100, 50)],
        {"kept": 150, "hung": 600, **TWICE},
    ),
    "a hang that passes": (
        [job(0, 0, 100, {"training": 91, "steps": 1}, 50)],
        {"kept": 151, "hung": 90, **ONCE},
    ),
    "a hang in the first step": (
        [job(0, 0, 100, ending="stopped"), job(125, 100, {"training": 900}, ending="killed")],
        {"kept": 100, "hung": 900, **TWICE},
    ),
    "an outage that starves the input": (
        [job(0, 0, 100, {"training": 131, "steps": 1, "failing": 120}, 50)],
        {"kept": 151, "outage": 130, **ONCE},
    ),
    "an outage that does not": (
        [job(0, 0, 100, {"training": 125, "steps": 120, "failing": 120})],
        {"kept": 225, **ONCE},
    ),
    "a hang with a short outage in it": (
        [job(0, 0, 100, {"training": 1001, "steps": 1, "failing": 100})],
        {"kept": 101, "outage": 160, "hung": 840, **ONCE},
    ),
    "a new session in one job": (
        [job(0, 0, 100, {"training": 1, "startup": 20, "restore": 5, "resumes": 70}, 50)],
        {"kept": 120, "redone": 31, **TWICE},
    ),
    "a rollback over two jobs": (
        [job(0, 0, 100), job(125, 100, 100), job(250, 40, 10)],
        {"kept": 50, "redone": 160, "startup": 60, "restore": 15},
    ),
    "evaluation in a call and between two": (
        [job(0, 0, 50, {"evaluating": 30}, 50), job(200, 100, 50, continues=True)],
        {"kept": 150, "unknown": 75, "evaluating": 75, **TWICE},
    ),
    "a job that starts beside another and takes over": (
        [job(0, 0, 100, ending="failed"), job(100, 80, 50)],
        {"kept": 130, "redone": 10, "startup": 28, "restore": 7},
    ),
    "stock trains in between": (
        [job(0, 0, 100), job(1125, 900, 50)],
        {"kept": 150, "unknown": 1000, **TWICE},
    ),
    "a note is missing": (
        [job(0, 0, 50, {"training": 10, "steps": 40, "missing": 30}, 50)],
        {"kept": 110, "unknown": 30, **ONCE},
    ),
}


@pytest.mark.parametrize("name", STORIES)
def test_each_second_is_put_down_to_its_cause(name):
    jobs, expected = STORIES[name]
    found = account(jobs, None)
    parts = {"kept": found.kept, "unknown": found.unknown, "evaluating": found.evaluating}
    parts = {kind: seconds for kind, seconds in {**parts, **found.lost}.items() if seconds > 1e-9}
    assert parts == pytest.approx(expected)


def test_steps_past_the_runs_checkpoint_are_not_kept():
    found = account([job(0, 0, 100, ending="killed")], 60)
    assert (found.kept, found.lost["redone"], found.goodput) == (60, 40, 60 / 125)


def test_goodput_is_unknown_if_most_of_the_time_is():
    assert account([], None).goodput is None
    assert account(STORIES["stock trains in between"][0], None).goodput is None


@pytest.mark.parametrize(
    ("jobs", "seconds", "change"),
    [
        (STORIES["a clean run"][0], None, ""),
        (STORIES["a rollback over two jobs"][0][:2], None, ""),
        ([job(0, 0, *saves(0, 4)), job(9000, 50, 10)], None, ""),  # The user's own choices.
        (STORIES["a shutdown"][0], 63, "as soon as it ends"),
        (STORIES["a hang that is killed"][0], 600, "--hang-timeout"),
        (STORIES["an outage that starves the input"][0], 130, "dual-region"),
        ([job(0, 0, *saves(0, 2), 40, ending="killed"), job(165, 100)], 20, 'save_every="25 s"'),
        ([job(0, 0, *saves(20, 4))], 40, "half as often"),
        ([job(0, 0, 10), job(35, 10, 10, continues=True)], 12.5, "each train() call"),
    ],
)
def test_the_advice_is_the_change_that_saves_most(jobs, seconds, change):
    advice = best_change(account(jobs, None), jobs) or (None, "")
    assert advice[0] == pytest.approx(seconds) and change in advice[1]


@pytest.mark.parametrize("seed", range(200))
def test_the_parts_add_up_to_the_wall_time_whatever_the_jobs_note(seed):
    rng, jobs, took_over = random.Random(seed), [], 0.0
    kinds = ["startup", "restore", "training", "saving", "evaluating", "ending", "outage"]

    def some_seconds():
        return rng.choice([0, rng.random(), rng.expovariate(1 / 200)])

    def some_step():
        return rng.choice([None, rng.randrange(300)])

    for _ in range(rng.randrange(1, 7)):
        took_over += some_seconds() * 5
        now = launched = took_over - some_seconds()
        step, spans = some_step(), []
        first = step
        for _ in range(rng.randrange(12)):
            seconds = {kind: some_seconds() for kind in ["training", *rng.sample(kinds, 2)]}
            now += rng.choice([sum(seconds.values())] * 4 + [some_seconds()])
            step = rng.choice([some_step(), step, (step or 0) + rng.randrange(50)])
            spans.append(
                Span(now, step, seconds, some_seconds(), some_seconds(), rng.random() < 0.2)
            )
        ending = rng.choice(["running", "finished", "stopped", "failed", "killed"])
        jobs.append(JobLog(launched, took_over, first, spans, ending, rng.random() < 0.3, 5))

    found = account(jobs, some_step())
    parts = [found.kept, found.unknown, *found.lost.values()]
    assert tuple(found.lost) == LOSSES and min(parts) >= 0
    assert sum(parts) == pytest.approx(found.wall)
    assert found.wall <= max(max(one.end, one.launched) for one in jobs) - jobs[0].launched + 1e-6
    assert found.goodput is None or 0 <= found.goodput <= 1
    best_change(found, jobs)
