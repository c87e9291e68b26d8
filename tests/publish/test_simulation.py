import collections
import subprocess
import sys
from pathlib import Path

import pytest

from tests.publish.rig.simulation import simulate

_FAULTS = [
    "429s",
    "503s",
    "damaged files",
    "garbled uploads",
    "jobs past their deadline",
    "jobs replaced",
    "jobs stopped by their disk",
    "kills",
    "late requests that took effect",
    "lost hosts",
    "lost replies",
    "outages",
    "power cuts",
    "rebuilt sessions",
    "rollbacks",
    "SIGTERMs",
    "spoiled records",
    "spoiled state files",
    "steps committed behind a newer one",
    "steps that retention spared the upload",
    "storms",
]


@pytest.mark.parametrize("first", [0, pytest.param(200, marks=pytest.mark.full)])
def test_promises_hold_under_every_kind_of_fault(first):
    totals = collections.Counter()
    for seed in range(first, first + 200):
        try:
            totals += simulate(seed)
        except BaseException as error:
            raise AssertionError(f"Replay with scripts/simulate --seed {seed}") from error
    assert [fault for fault in _FAULTS if not totals[fault]] == []
    assert totals["steps committed"] > 500


@pytest.mark.parametrize(
    "seed", [431, 749, 1059, 1121, 1126, 1148, 1181, 1470, 1515, 1769, 2747, 7182]
)
def test_rare_interleavings_of_lost_records_and_late_requests(seed):
    assert simulate(seed)["steps committed"]


def test_a_seed_gives_the_same_trace_each_time():
    for seed in range(15):
        first, second = [], []
        simulate(seed, first.append)
        simulate(seed, second.append)
        assert first == second


def test_the_command_replays_a_seed_as_another_process_ran_it():
    trace = []
    simulate(7, trace.append)
    command = [sys.executable, "-m", "tests.publish.rig.simulate_command", "--seed", "7"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines() == [*trace, "Seed 7 kept every promise."]
