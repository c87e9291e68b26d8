"""Puts the first Ctrl-C off until the running step is saved. A second one acts at once."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
from typing import Iterator

from tfckpt_hooks.events import logger
from tfckpt_hooks.publish.progress import JobProgress


@dataclasses.dataclass(eq=False)
class CtrlC:
    """Notes a Ctrl-C for the hook. On a TPU a second kills the process, as with stock the first."""

    _progress: JobProgress
    _is_on_tpu: bool
    was_pressed: bool = False
    _pid: int = dataclasses.field(default_factory=os.getpid)  # A forked child has nothing to save.

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Handles SIGINT. Off a TPU, a handler of the user's stays."""
        previous = signal.getsignal(signal.SIGINT)
        is_ours_to_handle = self._is_on_tpu or previous is signal.default_int_handler
        if not is_ours_to_handle or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) in (self._handle, signal.SIG_DFL):
                with contextlib.suppress(ValueError):  # Another thread has closed the session.
                    signal.signal(signal.SIGINT, previous)

    def _handle(self, number: int, frame: object) -> None:
        activity = self._progress.activity
        has_work = activity == "evaluating" and self._progress.status().steps_at_risk
        if os.getpid() != self._pid or not (has_work or activity in ("training", "saving")):
            raise KeyboardInterrupt
        self.was_pressed = True
        signal.signal(number, signal.SIG_DFL if self._is_on_tpu else signal.default_int_handler)
        logger.warning("Ctrl-C: saving at the next step. Press it again to stop at once.")
