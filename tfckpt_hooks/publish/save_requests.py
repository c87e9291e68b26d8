"""Requests for a save, from any machine. Each is an object, which goes once it is met."""

from __future__ import annotations

import contextlib
import math
from typing import Callable

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import ticks
from tfckpt_hooks.storage.store import ObjectInfo, Store

_INTERVAL = 3.0


class SaveRequests:
    """Finds requests for a save, and deletes those that are met. It never waits out an outage."""

    def __init__(self, store: Store, clock: Clock, committed: Callable[[], int | None]) -> None:
        self._store = store
        self._clock = clock
        self._committed = committed
        self._is_wanted = False
        self._saved_at: dict[ObjectInfo, float] = {}  # Infinite until its step is known.

    def request(self) -> None:
        self._is_wanted = True

    def take(self, step: Callable[[], int]) -> bool:
        """Tells whether to save at this step boundary."""
        if not self._is_wanted:
            return False
        self._is_wanted, now = False, step()
        for info in list(self._saved_at):
            self._saved_at[info] = min(self._saved_at[info], now)
        return True

    def run(self) -> None:
        for _ in ticks(self._clock, _INTERVAL):
            with contextlib.suppress(StoreError):
                self._look()

    def _look(self) -> None:
        committed = self._committed()
        for info in list(self._store.list(names.REQUESTS)):
            if info not in self._saved_at and self._is_for_an_earlier_job(info):
                self._store.delete(info.name, info.generation)
            elif info not in self._saved_at:
                self._saved_at[info] = math.inf
                self.request()
            elif committed is not None and self._saved_at[info] <= committed:
                self._store.delete(info.name, info.generation)

    def _is_for_an_earlier_job(self, request: ObjectInfo) -> bool:
        owner = self._store.stat(names.OWNER)
        return owner is not None and request.updated < owner.updated
