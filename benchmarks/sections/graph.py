"""What we add to the start-up of a graph as large as T5-11B's."""

from __future__ import annotations

import statistics

from benchmarks.harness import Bench, Row
from benchmarks.report import Table, Targets, ratio

_ROUTES = ["local", "direct"]


def run(bench: Bench) -> Row:
    layers = bench.pick(24, 1)
    table = Table(
        f"T5 with {layers}+{layers} layers and Adafactor at reduced width, in one process, saving "
        "steps 0, 1 and 2. Start-up runs from train() to the end of the first step, so it holds "
        "the pause for step 0. Set-up is recovery plus adding our ops.",
        contender="",
        variables="variables",
        startup="start-up, s",
        setup="our set-up, s",
        ops="ops",
        late_ops="added once the session is open",
        serialisations="times the graph is serialised",
        meta_imports=".meta imports",
    )
    names = ["stock", *_ROUTES]
    for repeat in range(bench.options.repeats or 1):
        for name in names[:: -1 if repeat % 2 else 1]:
            route = name if name in _ROUTES else None
            row = bench.child("t5_start.run", 1800, layers=layers, route=route)
            if route and repeat == 0 and "error" not in row:
                row = {**bench.child("restore.import_meta_graph"), **row}
            bench.free()
            table.add({"contender": name, **row})

    def median(name: str, key: str) -> float | None:
        values = [row[key] for row in table.rows if row["contender"] == name and key in row]
        return statistics.median(values) if values else None

    stock, stock_ops = median("stock", "startup"), median("stock", "ops")
    ops = {route: median(route, "ops") for route in _ROUTES}
    added = {route: int(n - stock_ops) for route, n in ops.items() if n and stock_ops}
    print(f"\nOps added: {', '.join(f'{route} {count}' for route, count in added.items())}.")
    targets = Targets()
    for route in _ROUTES:
        startup, setup = median(route, "startup"), median(route, "setup")
        targets.check(f"{route}: start-up / stock's", ratio(startup, stock), "<", 1.1)
        targets.check(f"{route}: our set-up / stock's start-up", ratio(setup, stock), "<", 0.1)
        targets.check(f"{route}: ops added after a save", median(route, "late_ops"), "<=", 0)
        targets.check(f"{route}: serialisations", median(route, "serialisations"), "<=", 1)
    return {"rows": table.rows, "ops_added": added, "targets": targets.rows}
