"""The way to the bucket in a simulation: slow, lossy, and sometimes gone for hours."""

from __future__ import annotations

import contextlib
import math

from tfckpt_hooks.errors import StoreError, TransientError
from tfckpt_hooks.storage.store import ABSENT

LONGEST_DELAY = 8 * 3600


class Network:
    def __init__(self, clock, rng, note):
        self.calm = False
        self.storm_until = self.outage_until = -math.inf
        self.changes = []  # The sender of each change that has landed.
        self._clock = clock
        self._rng = rng
        self._note = note
        self._changed_at = {}
        self._under_way = []
        self._held = []
        # Each seed has its own mix, since faults that are always on hide one another.
        self._lost = rng.choice([0, 0.01, 0.1])
        self._late = rng.choice([0, 0.02, 0.15])

    def is_creating(self, name):
        return any(o.name == name and o.if_generation == ABSENT for o in self._under_way)

    def send(self, sender, operation):
        clock, rng = self._clock, self._rng
        if not self.calm:
            stormy = clock.now < self.storm_until and rng.random() < 0.7
            if stormy or clock.now < self.outage_until:
                self._note("503s", sender, operation)
                raise TransientError("unavailable", 503)
            if operation.if_generation is not None and rng.random() < self._late:
                self.delay(sender, operation)
                clock.sleep(rng.choice([1, 60]))
                raise TransientError("timed out")
        self._under_way.append(operation)
        try:
            clock.sleep(rng.expovariate(10) if rng.random() < 0.98 else rng.uniform(0, 30))
        finally:
            self._under_way.remove(operation)
        result = self._land(sender, operation)
        if not self.calm and rng.random() < self._lost:
            self._note("lost replies", sender, operation)
            raise TransientError("connection reset")
        return result

    def delay(self, sender, operation):
        """It lands after a time, or just ahead of some later request, which finds more races."""

        def land():
            self._under_way.remove(operation)
            with contextlib.suppress(StoreError):
                self._land(sender, operation)
                self._note("late requests that took effect", sender, operation)

        def land_once():
            if entry in self._held:
                self._held.remove(entry)
                land()

        self._note("late requests", sender, operation)
        self._under_way.append(operation)
        entry = (land_once, self._rng.choice([0, 0.02, 0.1]))
        self._held.append(entry)
        self._clock.call_later(LONGEST_DELAY ** self._rng.uniform(0.2, 1), land_once)

    def let_late_requests_in(self):
        for land, chance in list(self._held):
            if self._rng.random() < chance:
                land()

    def _land(self, sender, operation):
        changes = operation.if_generation is not None
        if changes and self._clock.now < self._changed_at.get(operation.name, -math.inf) + 1:
            self._note("429s", sender, operation)
            raise TransientError("one change a second", 429)
        self._note("requests", sender, operation)
        result = operation.apply()
        if changes:
            self._changed_at[operation.name] = self._clock.now
            self.changes.append(sender)
        return result
