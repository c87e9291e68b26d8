"""Calls `on_event` in order, on a thread of its own, since a callback may run a whole eval."""

from __future__ import annotations

import collections
from typing import Callable

from tfckpt_hooks.events import CheckpointEvent, logger
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, wait_until


class Callbacks:
    def __init__(self, clock: Clock, on_event: Callable[[CheckpointEvent], object] | None) -> None:
        self._clock = clock
        self._on_event = on_event
        self._waiting: collections.deque[CheckpointEvent] = collections.deque()
        self._closed = False

    def start(self) -> None:
        """Starts the thread. Call it from training's, whose CPU priority it then has."""
        self._thread = in_background(self._clock, "on-event", self._run)

    def deliver(self, event: CheckpointEvent) -> None:
        if self._closed:
            self._call(event)
        else:
            self._waiting.append(event)
            self._clock.wake()

    def close(self, limit: float) -> None:
        self._closed = True
        self._clock.wake()
        if not wait_until(self._clock, self._thread.done, limit):
            logger.warning("on_event is still running after %s.", format_seconds(limit))

    def _run(self) -> None:
        while wait_until(self._clock, lambda: self._waiting or self._closed, LIMITED_ELSEWHERE):
            if not self._waiting:
                return
            self._call(self._waiting.popleft())

    def _call(self, event: CheckpointEvent) -> None:
        try:
            if self._on_event:
                self._on_event(event)
        except BaseException:
            logger.exception("on_event raised for a %r event. Training goes on.", event.kind)
