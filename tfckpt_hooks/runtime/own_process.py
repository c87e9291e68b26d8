"""Tells how long this process took to come to its first job."""

from __future__ import annotations

import functools
import os
import sys
import time

from tfckpt_hooks.runtime.process_tree import stat_field

_START_TIME = 22
_LONGEST_STARTUP = 600.0  # An older process, such as a notebook's, was busy with something else.


class Process:
    has_trained = False

    def startup_seconds(self) -> float:
        """Returns the time since the launch, if that went into starting a job. Only Linux tells."""
        if self.has_trained or sys.platform != "linux":
            return 0.0
        ticks = stat_field("self", _START_TIME)
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return age if 0 < age <= _LONGEST_STARTUP else 0.0


@functools.lru_cache(maxsize=None)
def process_of(pid: int) -> Process:
    """Returns the one record of this process. A forked child has its own."""
    return Process()
