"""A supervisor's decisions in virtual time. It looks every second, and a job beats every 15."""

import math
from typing import NamedTuple, Optional

import pytest

from tfckpt_hooks.policy import restarts
from tfckpt_hooks.policy.restarts import Beat, Look

LAUNCH, MAX_STEPS = 20, 1000


class Launch(NamedTuple):
    """One start of the command. Its job begins after LAUNCH, and trains a step a second."""

    seconds: float = 5
    status: int = 1
    commits: int = 0  # So many more steps, as it ends.
    state: str = "running"  # What its last heartbeat says.
    cause: Optional[str] = None
    max_steps: Optional[int] = MAX_STEPS
    stalls_at: float = math.inf
    freezes_at: float = math.inf
    ends_at: Optional[float] = None  # Its train() call, if that is before the command's end.


CRASH, NOTHING_TO_TRAIN = Launch(), Launch(status=0)
KILL, FRUITLESS = Launch(100, 137, commits=50), Launch(100)
FINISH = Launch(100, 0, MAX_STEPS, "finished")


def old_beat(state, **fields):
    return Beat("old", "vm:1", -500, 0, 30, state, **{"max_steps": MAX_STEPS, **fields})


class Night:
    """A run, the launches that train it, and a supervisor. The last launch repeats."""

    def __init__(self, *launches, beat=None, committed=0, down=(), unwritable=(), rival_at=None):
        self.now, self.began = 0, []
        self._launches, self._beat, self._committed = launches, beat, committed
        self._down, self._unwritable, self._rival_at = down, unwritable, rival_at

    def supervise(self, timeout=None, max_restarts=None):
        starts, look = [], self._look()
        while True:
            starts.append(self._start(restarts.begin(look), starts, timeout))
            while (decision := restarts.decide(starts, max_restarts)) is None:
                self.now += 1
                starts[-1] = restarts.observe(starts[-1], self._look())
            if decision.delay is None:
                return decision
            self.now += math.ceil(decision.delay)
            look = self._look()
            if decision := restarts.decide_again(starts[-1], look):
                return decision

    def _start(self, start, earlier, timeout):
        launch = self._launches[min(len(earlier), len(self._launches) - 1)]
        self.began.append(self.now)
        assert len(self.began) < 100
        for age in range(1, 10**5):
            self.now += 1
            self._act(launch, age)
            start = restarts.observe(start, self._look())
            if age >= launch.seconds:
                return start._replace(status=launch.status)
            if restarts.hung_for(start, earlier, timeout) is not None:
                return start._replace(status=launch.status, hung=True)
        raise AssertionError("it waits for ever")

    def _act(self, launch, age):
        end = launch.ends_at or launch.seconds
        is_due = LAUNCH <= age <= end and ((age - LAUNCH) % 15 == 0 or age == end)
        is_displaced = self._beat and self._beat.job == "rival"
        is_cut_off = int(self.now) in self._unwritable or age >= launch.freezes_at
        if is_due and not is_displaced and not is_cut_off:
            self._committed += launch.commits * (age == end)
            number, step = len(self.began), self._committed + min(age, launch.stalls_at) - LAUNCH
            beat = Beat(f"job {number}", f"vm:{100 + number}", self.now, 0, 30, step=step)
            self._beat = beat._replace(
                state=launch.state if age == end else "running",
                cause=launch.cause if age == end else None,
                max_steps=launch.max_steps,
                still_for=max(0, age - launch.stalls_at),
                patience=180 if age > 60 < launch.stalls_at else 1800,
            )

    def _look(self):
        if self._rival_at is not None and self.now >= self._rival_at:
            self._beat = Beat("rival", "other:7", self.now, 0, 30)
        if self.now in self._down:
            return Look(self.now, is_outage=True)
        beat = self._beat and self._beat._replace(age=self.now - self._beat.stamp)
        owner = beat and beat.process
        return Look(self.now, beat, owner, self._committed, self.now in self._unwritable)


FOR_EVER = {"seconds": math.inf, "status": 143}
FINISHED, GAVE_UP, TAKEN = "has finished", "3 starts in a row", "taken the run over"
DONE = {"beat": old_beat("finished", step=MAX_STEPS), "committed": MAX_STEPS}

# The night; then when each start began, the exit status, and words of the reason.
SCENARIOS = {
    "an unbroken run": (Night(FINISH), [0], 0, FINISHED),
    "kills after progress": (Night(*[KILL] * 4, FINISH), [0, 101, 202, 303, 404], 0, FINISHED),
    "a broken command": (Night(CRASH._replace(status=7)), [0, 6, 12], 7, GAVE_UP),
    "steps that are never committed": (Night(FRUITLESS), [0, 101, 202], 1, GAVE_UP),
    "progress begins the count anew": (
        Night(CRASH, CRASH, KILL, CRASH),
        [0, 6, 12, 113, 119, 125],
        1,
        GAVE_UP,
    ),
    "0 with training unfinished": (Night(KILL._replace(status=0), FINISH), [0, 101], 0, FINISHED),
    "0 that hides a failure each time": (
        Night(Launch(100, 0, state="failed", cause="error")),
        [0, 101, 202],
        1,
        "left training unfinished",
    ),
    "a shutdown": (Night(Launch(100, 143, 5, "stopped", "signal"), FINISH), [0, 101], 0, FINISHED),
    "divergence": (Night(Launch(100, 1, 5, "failed", "diverged")), [0], 1, "diverged"),
    "a setting that the job refuses": (
        Night(Launch(30, 1, 0, "failed", "refused")),
        [0],
        1,
        "refu",
    ),
    "a setting refused before any heartbeat": (Night(Launch(status=78)), [0], 78, "refused"),
    "Ctrl-C through ssh": (Night(Launch(status=130)), [0], 130, "Ctrl-C"),
    "--stop-job": (Night(Launch(100, 1, 0, "stopped", "taken_over")), [0], 1, TAKEN),
    "a takeover": (Night(KILL, rival_at=90), [0], 137, TAKEN),
    "a takeover between two starts": (Night(KILL, rival_at=101), [0], 137, TAKEN),
    "a takeover of a frozen job": (Night(Launch(**FOR_EVER), rival_at=90), [0], 143, TAKEN),
    "a finished run": (Night(NOTHING_TO_TRAIN, **DONE), [0], 0, FINISHED),
    "a finished run that is extended": (Night(CRASH, KILL, FINISH, **DONE), [0, 6, 107], 0, "fini"),
    "a kill after the last commit": (
        Night(Launch(100, 137, MAX_STEPS), NOTHING_TO_TRAIN),
        [0, 101],
        0,
        FINISHED,
    ),
    "0 from a launch that did not go on with an unfinished run": (
        Night(NOTHING_TO_TRAIN, FINISH, beat=old_beat("stopped"), committed=5),
        [0, 6],
        0,
        FINISHED,
    ),
    "an earlier job's divergence": (
        Night(CRASH, FINISH, beat=old_beat("failed", cause="diverged")),
        [0, 6],
        0,
        FINISHED,
    ),
    "the same, first seen after an outage": (
        Night(CRASH, FINISH, beat=old_beat("failed", cause="diverged"), down=range(3)),
        [0, 6],
        0,
        FINISHED,
    ),
    "a program without a heartbeat": (Night(NOTHING_TO_TRAIN), [0], 0, "no heartbeat"),
    "early stopping": (Night(Launch(100, 0, 5, "finished")), [0], 0, FINISHED),
    "a failure after early stopping": (Night(Launch(100, 3, 5, "finished")), [0], 3, FINISHED),
    "a failure after train(steps=)": (
        Night(FINISH._replace(status=3, max_steps=None)),
        [0],
        3,
        FINISHED,
    ),
    "a kill after train(steps=)": (
        Night(FINISH._replace(status=137, max_steps=None)),
        [0],
        137,
        FINISHED,
    ),
    "a kill after early stopping": (Night(Launch(100, 137, 5, "finished")), [0], 137, FINISHED),
    "a crash between two train() calls": (
        Night(FINISH._replace(status=1), FINISH),
        [0, 101],
        0,
        FINISHED,
    ),
    "an evaluation that always fails": (
        Night(FINISH._replace(status=1), CRASH),
        [0, 101],
        1,
        "finished, though the command exited with 1",
    ),
    "a day's evaluation": (Night(FINISH._replace(seconds=86400, ends_at=100)), [0], 0, FINISHED),
    "launches in an outage": (
        Night(*[CRASH] * 9, FINISH, down=range(200)),
        [0, 6, 12, 19, 28, 41, 62, 97, 132, 167],
        0,
        FINISHED,
    ),
    "launches in an outage of writes": (
        Night(CRASH, unwritable=range(15)),
        [0, 6, 12, 19, 28, 41],
        1,
        GAVE_UP,
    ),
    "an end that the supervisor cannot see": (Night(FINISH, down=range(50, 9000)), [0], 0, "fini"),
    "a kill that it cannot see": (Night(KILL, FINISH, down=range(50, 9000)), [0, 101], 0, "fini"),
    "a stalled step": (Night(Launch(**FOR_EVER, stalls_at=80), FINISH), [0, 261], 0, FINISHED),
    "a frozen process": (Night(Launch(**FOR_EVER, freezes_at=81), FINISH), [0, 261], 0, FINISHED),
    "a long compile": (Night(FINISH._replace(seconds=1700, stalls_at=LAUNCH)), [0], 0, FINISHED),
    "a launch that hangs, and exits with 0 when told": (
        Night(Launch(math.inf, 0, freezes_at=0)),
        [0, 1801, 5402],
        1,
        "hung. Giving up",
    ),
    "an hour's silence in an outage of writes": (
        Night(FINISH._replace(seconds=4000), unwritable=range(100, 3700)),
        [0],
        0,
        FINISHED,
    ),
}


@pytest.mark.parametrize(("night", "began", "status", "words"), SCENARIOS.values(), ids=SCENARIOS)
def test_a_night(night, began, status, words):
    decision = night.supervise()
    assert (night.began, decision.status) == (began, status)
    assert words in decision.reason


@pytest.mark.parametrize("most", [0, 2])
def test_max_restarts_bounds_even_starts_that_make_progress(most):
    night = Night(KILL)
    decision = night.supervise(max_restarts=most)
    assert (len(night.began), decision.status) == (most + 1, 137)
    assert "--max-restarts" in decision.reason


@pytest.mark.parametrize(
    ("launch", "began"),
    [
        (FINISH, [0]),
        (Launch(**FOR_EVER, stalls_at=70), [0, 96]),
        (Launch(**FOR_EVER, freezes_at=81), [0, 111]),
    ],
)
def test_a_timeout_that_is_given_holds_as_closely_as_heartbeats_allow(launch, began):
    night = Night(launch, FINISH)
    assert (night.supervise(timeout=21).status, night.began) == (0, began)


def test_a_live_jobs_commits_are_not_the_progress_of_a_launch_that_fails():
    start = restarts.begin(Look(0, old_beat("running"), "vm:1", 10))
    start = restarts.observe(start, Look(5, old_beat("running")._replace(stamp=4), "vm:1", 20))
    assert GAVE_UP in restarts.decide([start._replace(status=1)] * 3, None).reason


@pytest.mark.parametrize(
    ("state", "process", "is_own"),
    [
        ("running", "vm:1", True),  # The next train() call.
        ("finished", "vm:2", True),  # A script's next program.
        ("dead", "vm:2", True),
        ("running", "vm:2", False),
    ],
)
def test_the_next_job_is_the_commands_unless_it_displaces_a_live_one(state, process, is_own):
    start = restarts.observe(restarts.begin(Look(0)), Look(1, Beat("a", "vm:1", 1, 0, 30, state)))
    start = restarts.observe(start, Look(2, Beat("b", process, 2, 0, 30)))
    assert (start.own.job == "b") == is_own


def test_a_timeout_shorter_than_the_time_between_heartbeats_stops_no_healthy_job():
    start, beat = restarts.begin(Look(0)), Beat("a", "vm:1", 1, 0, 30, step=5)
    for now in (1, 29):
        start = restarts.observe(start, Look(now, beat, "vm:1", 0))
    assert restarts.hung_for(start, [], timeout=3) is None


def test_a_job_that_names_its_start_is_not_confused_with_another():
    start = restarts.observe(restarts.begin(Look(0), "mine"), Look(1, Beat("a", "vm:1", 1, 0, 30)))
    ours = Beat("b", "vm:2", 2, 0, 30, "finished", start_id="mine")
    for beat in (ours, Beat("c", "vm:3", 3, 0, 30), Beat("d", "vm:4", 4, 0, 30, start_id="other")):
        start = restarts.observe(start, Look(beat.stamp, beat))
        assert start.own == ours
