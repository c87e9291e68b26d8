"""Keeps the exit status of a process from being changed while Python tears down."""

from __future__ import annotations

import atexit
import ctypes
import functools
import signal
import sys
import threading
import traceback

from tfckpt_hooks.runtime.clock import Clock


def prepare_exit(clock: Clock, until: float, signals: list[int]) -> None:
    """Keeps `signals` from changing the status of an exit that is beginning.

    A program that outlives `until` has chosen to go on, and is left alone.
    """

    def ignore_signals() -> None:
        if clock.monotonic() < until:
            for number in signals:  # Python is about to give those it handles their default back.
                signal.signal(number, signal.SIG_IGN)

    atexit.register(ignore_signals)
    guard_exit()


@functools.lru_cache(maxsize=None)
def guard_exit() -> None:
    """Keeps a thread that is left inside TensorFlow from aborting the exit. Repeats do nothing."""
    if sys.platform == "linux":
        atexit.register(_park_late_threads)


def _park_late_threads() -> None:
    """Has a thread that returns from TensorFlow during the exit sleep, and not abort it.

    Python ends such a thread by unwinding it, and C++ then terminates. `os._exit` would need the
    status, which an exit handler is not told.
    """
    if not _another_thread_is_busy():
        return
    libc, libstdcxx = ctypes.CDLL(None), ctypes.CDLL("libstdc++.so.6")
    libstdcxx._ZSt13set_terminatePFvvE(libc.pause)  # std::set_terminate
    # After Python, C flushes and leaves with the status. Its static destructors must not run: they
    # would free what that thread uses, and one that terminated would park the main thread.
    libc.on_exit(libc._exit, None)
    libc.on_exit(libc.fcloseall, None)


def _another_thread_is_busy() -> bool:
    """Tells whether another thread is in TensorFlow, or in our code and may yet enter it."""
    return any(
        frame.f_globals.get("__name__", "").startswith(("tensorflow.", "tfckpt_hooks."))
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(innermost)
    )
