"""Markdown tables, and targets beside what was measured."""

from __future__ import annotations

import operator
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any, Iterable

import psutil

from benchmarks.harness import Row

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def hardware() -> Row:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "load at start": round(os.getloadavg()[0], 2),
        "python": platform.python_version(),
        "tensorflow": metadata.version("tensorflow"),
    }


class Table:
    """Prints each row as it comes. `columns` maps a row's keys to headings."""

    def __init__(self, caption: str, **columns: str) -> None:
        self.rows: list[Row] = []
        self._keys = list(columns)
        print(f"\n{caption}\n")
        _print_line(columns.values())
        _print_line("---" for _ in columns)

    def add(self, row: Row) -> Row:
        self.rows.append(row)
        cells = [_cell(row.get(key)) for key in self._keys]
        if "error" in row:
            cells[-1] = f"{cells[-1]} FAILED: {row['error']}".strip()
        _print_line(cells)
        return row


class Targets(Table):
    def __init__(self) -> None:
        super().__init__("Targets:", name="", target="target", measured="measured", verdict="")

    def check(self, name: str, measured: float | None, relation: str, bound: float) -> None:
        verdict = "not measured"
        if measured is not None:
            verdict = "met" if _RELATIONS[relation](measured, bound) else "missed"
        target = f"{relation} {bound:g}"
        self.add({"name": name, "target": target, "measured": measured, "verdict": verdict})


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None or below <= 0 else above / below


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _print_line(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
