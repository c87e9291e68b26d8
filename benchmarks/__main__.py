"""Measures saving beside its alternatives, against the emulator."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from typing import Callable, Collection

from benchmarks import report
from benchmarks.harness import ROOT, open_bench
from benchmarks.sections import (
    compare,
    defaults,
    export,
    graph,
    host,
    pod,
    pull,
    resend,
    restart,
    restore,
    scale,
    soak,
    upload,
)

SECTIONS = {
    "compare": compare.run,
    "upload": upload.run,
    "resend": resend.run,
    "scale": scale.run,
    "defaults": defaults.run,
    "host": host.run,
    "pod": pod.run,
    "graph": graph.run,
    "pull": pull.run,
    "export": export.run,
    "restart": restart.run,
    "restore": restore.run,
    "soak": soak.run,
}
DEFAULT_SECTIONS = ["compare", "upload", "resend", "scale"]


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
        return text.split(",")

    return parse


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        type=_some_of(SECTIONS),
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)}; by default {', '.join(DEFAULT_SECTIONS)}",
    )
    add("--quick", action="store_true", help="tiny sizes, to check the harness")
    for flag, section, known in [
        (
            "--only",
            "compare, connections, first-save, restart and restore",
            [*compare.CONTENDERS, *compare.LIMITS],
        ),
        ("--conditions", "compare", compare.CONDITIONS),
        (
            "--parts",
            "defaults, host, pod and restore",
            [*defaults.PARTS, *host.PARTS, *pod.PARTS, *restore.PARTS],
        ),
    ]:
        add(flag, type=_some_of(known), help=f"for {section}, some of {','.join(known)}")
    add("--idle", type=float, default=0.25, help="seconds a step waits, as for an accelerator")
    add("--ref-variables", action="store_true", help="in place of resource variables")
    add("--ops", type=int, default=10**6, help="in the graph of pod's first-save")
    add("--repeats", type=int, help="for upload (15), pull (5), export and restore (3), others (1)")
    add("--out", type=Path, default=ROOT / "build/bench", metavar="DIR", help="for JSON and logs")
    return parser.parse_args()


def main() -> int:
    options = _parse()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))  # Cleans up on the way.
    options.out = options.out.resolve()
    hardware = report.hardware()
    print(", ".join(f"{name}: {value}" for name, value in hardware.items()))
    if options.quick:
        print("\nTiny sizes: these figures and verdicts only show that the harness works.")
    with open_bench(options) as bench:
        for name in [name for names in options.sections for name in names] or DEFAULT_SECTIONS:
            print(f"\n## {name}")
            started, bench.bucket_in_memory = time.monotonic(), False
            results = SECTIONS[name](bench)
            about = {"arguments": sys.argv[1:], "hardware": hardware, "quick": options.quick}
            about["wall_seconds"] = time.monotonic() - started
            about["bucket_in_memory"] = bench.bucket_in_memory
            path = options.out / f"{name}.json"
            path.write_text(json.dumps({**about, **results}, indent=1))
            print(f"\nTook {about['wall_seconds']:.0f} s. Results: {path}")
    return 1 if bench.crashes else 0


if __name__ == "__main__":
    sys.exit(main())
