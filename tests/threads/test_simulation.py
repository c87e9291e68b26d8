import collections
import subprocess
import sys

from tests.threads.simulation import simulate


def test_promises_hold_with_every_thread_running():
    totals = collections.Counter()
    for seed in range(20):
        try:
            totals += simulate(seed)
        except BaseException as error:
            raise AssertionError(f"Replay with scripts/simulate --threads --seed {seed}") from error
    wanted = ["503s", "SIGTERMs", "kills", "rebuilt sessions", "lost", "dropped", "retired"]
    assert [what for what in wanted if not totals[what]] == []
    assert totals["committed"] > 100


def test_a_seed_gives_the_same_trace_each_time():
    first, second = [], []
    simulate(3, first.append)
    simulate(3, second.append)
    assert first == second


def test_none_of_this_needs_tensorflow():
    program = "import sys, tests.threads.simulation; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
