"""Who reads a checkpoint for a restore: this client, or the hosts that hold the variables."""

from __future__ import annotations

import math
from typing import Collection, Sequence

from tfckpt_hooks.policy.thresholds import Thresholds


def should_feed(host_sizes: Collection[int], connections_per_host: int, limits: Thresholds) -> bool:
    """Tells whether the client reads faster than the hosts. It also reads no byte twice."""
    theirs = sum(_readers(size, connections_per_host, limits) for size in host_sizes)
    return sum(host_sizes) <= limits.most_to_feed or theirs <= limits.client_connections


def share_out(sizes: Sequence[int], connections: int, limits: Thresholds) -> list[list[int]]:
    """Splits a host's tensors, in file order, into runs that it reads side by side."""
    total = sum(sizes)
    runs: list[list[int]] = [[] for _ in range(_readers(total, connections, limits))]
    share, before = math.ceil((total + 1) / len(runs)), 0
    for position, size in enumerate(sizes):
        runs[before // share].append(position)
        before += size
    return [run for run in runs if run]


def _readers(size: int, connections: int, limits: Thresholds) -> int:
    return max(1, min(connections, size // limits.least_read))
