"""Ties a session's life to the snapshot that lives in it."""

from __future__ import annotations

import functools
import threading
from typing import Any

from tfckpt_hooks.log import logger
from tfckpt_hooks.publish.workers import in_background, is_done
from tfckpt_hooks.training.saving import Saving

_CLOSE_LIMIT = 30.0
_POLL = 0.2


class SessionGuard:
    """Makes `close` wait for the staging, and `run` give way when a save is stuck."""

    def __init__(self, session: Any, saving: Saving, idle_limit: float, remote: bool) -> None:
        self._session = session
        self._saving = saving
        self._idle_limit = idle_limit
        self._trainer = threading.current_thread()
        self._stock_run, self._stock_close = session.run, session.close
        session.close = self.close
        if remote:
            session.run = self._run

    def close(self) -> None:
        if vars(self._session).pop("close", None) is None:
            return
        self._saving.session_ending(self._idle_limit)
        vars(self._session).pop("run", None)
        # TensorFlow would wait for a worker's write to the bucket, or for ever for a frozen one.
        if not is_done(in_background("close", self._stock_close), _CLOSE_LIMIT):
            logger.warning("The session is still closing; going on without it.")
        self._saving.session_ended()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """The frozen worker that holds up a save holds up the training step too.

        Closing the session does not end that step, and a timeout on it could cut a sound one
        short. So during a save it runs on a thread that can be left behind.
        """
        if self._saving.capture is None or threading.current_thread() is not self._trainer:
            return self._stock_run(*args, **kwargs)
        result = in_background("run", functools.partial(self._stock_run, *args, **kwargs))
        while not is_done(result, _POLL):
            if self._saving.stuck:
                raise self._saving.stuck
        return result.result()
