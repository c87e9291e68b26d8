"""How much is sent again when the bucket is flaky."""

from __future__ import annotations

from benchmarks.harness import Bench, Row
from benchmarks.report import Table, Targets
from tfckpt_hooks import RetryPolicy
from tfckpt_hooks.testing import Fault, FaultPlan

_RATE = 0.3
_PART_SIZE = 64 * 1024


def run(bench: Bench) -> Row:
    parts, retry = bench.pick(2000, 50), RetryPolicy(initial_delay=0.01, max_delay=0.1)
    table = Table(
        f"One step through the publisher, in parts of {_PART_SIZE // 1024} KiB, with retry delays "
        f"cut to {retry.max_delay} s at most. {_RATE:.0%} of requests get 503 after their whole "
        f"body is read, so {1 / (1 - _RATE):.2f} is to be expected on average.",
        parts="parts",
        requests="requests",
        refused="refused",
        sent_over_stored="sent / stored",
        intact="stored intact",
    )
    faults = FaultPlan(Fault("error", rate=_RATE))
    row = bench.child(
        "publishing.resend", parts=parts, part_size=_PART_SIZE, retry=retry, faults=faults
    )
    bench.free()
    table.add({"parts": parts, **row})
    targets = Targets()
    targets.check("bytes sent / stored", row.get("sent_over_stored"), "<", 1.5)
    return {"rows": table.rows, "targets": targets.rows}
