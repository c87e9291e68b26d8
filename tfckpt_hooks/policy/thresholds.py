"""The sizes and times at which a save or a restore changes its ways. Tests give smaller ones."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.policy.units import GIB, MIB


class Thresholds(NamedTuple):
    most_to_gather: int = 2 * GIB  # It all passes through the client's network and disk.
    gathered_piece: int = 8 * MIB  # It is copied several times on its way out of gRPC.
    least_staged_segment: int = 32 * MIB
    direct_segment: int = GIB  # What a host writes between two signs of progress.
    least_direct_piece: int = 16 * MIB  # Each costs TensorFlow's client a dozen requests.
    # That client copies a piece to the host's temporary folder first, through buffers that glibc
    # is slow to reuse. So the host may hold twice this, and a little more.
    most_spooled: int = 344 * MIB
    most_to_feed: int = 2 * GIB
    client_connections: int = 16  # More would not get through a client's network.
    least_read: int = 320 * MIB  # TensorFlow's client reads up to 64 MiB too far: a fifth of this.
    name_interval: float = 1.0  # Cloud Storage takes one change a second for each name.
    report_interval: float = 60.0  # A long wait is reported so often.


DEFAULT = Thresholds()
