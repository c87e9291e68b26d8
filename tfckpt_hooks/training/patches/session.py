"""Ties a session's life to the snapshot that lives in it."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
from typing import Any, Callable

from tfckpt_hooks.events import logger
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import wait_until
from tfckpt_hooks.training.run_watch import RunWatch
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.spares import Spares

_CLOSE_LIMIT = 30.0
_BRIEF_LIMIT = 1.0


@dataclasses.dataclass(eq=False)
class SessionGuard:
    """Makes `close` wait for the staging, and `run` keep off the snapshot and never hang.

    Args:
        overwrites_snapshot: Whether running these fetches would change what is being staged.
        watch: For a remote session, what decides that a run will never return.
        last_words: Fetches what else would die with the session.
    """

    _session: Any
    _saver: SnapshotSaver
    _spares: Spares
    _clock: Clock
    _idle_limit: float
    _overwrites_snapshot: Callable[[Any], bool]
    _watch: RunWatch | None
    _last_words: Callable[[Any], None]

    def __post_init__(self) -> None:
        self._trainer = threading.current_thread()
        self._stock_run, self._stock_close = self._session.run, self._session.close
        self._session.run, self._session.close = self._run, self.close

    def is_guarding(self, session: Any) -> bool:
        return session is self._session and "close" in vars(session)

    def close(self) -> None:
        if vars(self._session).pop("close", None) is None:
            return
        self._spares.note_closing(sys.exc_info()[1])
        self._saver.session_ending(self._idle_limit)
        vars(self._session).pop("run", None)
        self._finish("last words", functools.partial(self._last_words, self._session))
        # TensorFlow would wait for a worker's write to the bucket, or for ever for a frozen one.
        if not self._finish("close", self._stock_close, self._saver.is_host_writing):
            logger.warning("The session is still closing; going on without it.")
        self._saver.session_ended()

    def _finish(self, name: str, task: Callable[[], None], is_held_up: bool = False) -> bool:
        """Waits for the task, though only briefly if it is unlikely to end."""
        clock, hopeless = self._clock, self._watch is not None and self._watch.gave_up
        # After SIGTERM, the commit needs the rest.
        limit = min(_CLOSE_LIMIT, clock.time_left() / 8)
        if is_held_up or hopeless or self._saver.must_stop():
            limit = 0
        return wait_until(clock, in_background(clock, name, task).done, max(limit, _BRIEF_LIMIT))

    def _run(self, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a step on a thread that can be left behind, since a frozen worker can hold it.

        Closing the session does not end such a step, and a timeout could cut a sound one short.
        """
        if self._saver.has_a_snapshot and self._overwrites_snapshot(fetches):
            self._saver.let_go_of_the_snapshot()
        run = functools.partial(self._stock_run, fetches, *args, **kwargs)
        if threading.current_thread() is not self._trainer:
            return run()
        with self._spares.around_a_run():
            return self._watch.outlive(run, self._saver.is_saving_still) if self._watch else run()
