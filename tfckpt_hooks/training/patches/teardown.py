"""A thread that returns from TensorFlow while Python tears down aborts the process."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import traceback

from tfckpt_hooks.runtime.clock import Clock


def prepare_exit(status: int, clock: Clock, until: float, signals: list[int]) -> None:
    """Keeps an abort, or one of `signals`, from changing the `status` of an exit that is beginning.

    Exit handlers still run. A program that outlives `until` has chosen to go on, and is left alone.
    """

    def leave() -> None:
        if clock.monotonic() >= until:
            return
        for number in signals:  # Python is about to give those that it handles their default back.
            signal.signal(number, signal.SIG_IGN)
        if _a_thread_is_in_tensorflow():
            atexit.unregister(leave)
            atexit._run_exitfuncs()
            try:
                sys.stdout.flush()
            finally:
                os._exit(status)

    atexit.register(leave)


def _a_thread_is_in_tensorflow() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("tensorflow.")
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )
