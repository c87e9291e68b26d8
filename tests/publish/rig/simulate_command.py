"""Runs the commit protocol's simulation over many seeds, or replays one with a trace."""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import functools
import os
import sys
import time

from tests.publish.rig import simulation
from tests.publish.rig.oracle import Broken
from tests.threads import simulation as threaded


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--seeds", type=int, default=1000, help="how many (default: 1000)")
    choice.add_argument("--seed", type=int, help="replay this one")
    parser.add_argument("--first", type=int, default=0, help="the first of --seeds (default: 0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--threads", action="store_true", help="run every thread of a job too")
    arguments = parser.parse_args()
    simulate = (threaded if arguments.threads else simulation).simulate
    if arguments.seeds < 1 or arguments.jobs < 1:
        parser.error("--seeds and --jobs must be 1 or more")
    if arguments.seed is not None:
        simulate(arguments.seed, print)
        print(f"Seed {arguments.seed} kept every promise.")
        return 0

    began, totals, failures = time.monotonic(), collections.Counter(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs) as pool:
        for seed, (counts, problem) in zip(
            seeds, pool.map(functools.partial(_attempt, simulate), seeds, chunksize=20)
        ):
            totals.update(counts)
            if problem:
                failures += 1
                print(f"FAILED: --seed {seed}: {problem}", flush=True)
    for what, count in sorted(totals.items()):
        print(f"{count:12,} {what}")
    print(f"{len(seeds):,} seeds, {failures:,} failed, in {time.monotonic() - began:.0f} s.")
    return 1 if failures else 0


def _attempt(simulate, seed):
    try:
        return simulate(seed), None
    except (Broken, Exception) as error:
        return {}, repr(error)


if __name__ == "__main__":
    sys.exit(main())
