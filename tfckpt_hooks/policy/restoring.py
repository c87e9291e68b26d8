"""Who reads a checkpoint for a restore: this client, or the hosts that hold the variables."""

from __future__ import annotations

import math
from typing import Collection, Sequence

from tfckpt_hooks.policy.units import GIB, MIB

_MOST_TO_FEED = 2 * GIB
_CLIENT_CONNECTIONS = 16  # More would not get through a client's network.
_LEAST_READ = 320 * MIB  # TensorFlow's client reads up to 64 MiB too far, which is a fifth of this.


def should_feed(host_sizes: Collection[int], connections_per_host: int) -> bool:
    """Whether the client reads faster than the hosts. It also reads no byte twice."""
    theirs = sum(_readers(size, connections_per_host) for size in host_sizes)
    return sum(host_sizes) <= _MOST_TO_FEED or theirs <= _CLIENT_CONNECTIONS


def share_out(sizes: Sequence[int], connections: int) -> list[list[int]]:
    """Splits a host's tensors, in file order, into runs that it reads side by side."""
    total = sum(sizes)
    runs: list[list[int]] = [[] for _ in range(_readers(total, connections))]
    share, before = math.ceil((total + 1) / len(runs)), 0
    for position, size in enumerate(sizes):
        runs[before // share].append(position)
        before += size
    return [run for run in runs if run]


def _readers(size: int, connections: int) -> int:
    return max(1, min(connections, size // _LEAST_READ))
