"""Decides which fault of the current plan, if any, hits a request."""

from __future__ import annotations

import random
import re
import threading
import time

from tfckpt_hooks.testing._faults import Fault, FaultPlan
from tfckpt_hooks.testing._server.calls import Call


class RunningPlan:
    """A plan with its clock and its counts."""

    def __init__(self, plan: FaultPlan) -> None:
        self.plan = plan
        self.replaced = threading.Event()
        self._started = time.monotonic()
        self._random = random.Random(plan.seed)
        self._matches = [0] * len(plan.faults)
        self._hits = [0] * len(plan.faults)
        self._lock = threading.Lock()

    def fault_for(self, call: Call, client: str) -> Fault | None:
        age = time.monotonic() - self._started
        with self._lock:
            for index, fault in enumerate(self.plan.faults):
                if not _matches(fault, call, client, age) or self._hits[index] == fault.times:
                    continue
                self._matches[index] += 1
                if self._matches[index] > fault.after and self._random.random() < fault.rate:
                    self._hits[index] += 1
                    return fault
        return None


class Injector:
    def __init__(self) -> None:
        self.running = RunningPlan(FaultPlan())
        self._lock = threading.Lock()

    def replace(self, plan: FaultPlan) -> None:
        with self._lock:
            old, self.running = self.running, RunningPlan(plan)
        old.replaced.set()


def _matches(fault: Fault, call: Call, client: str, age: float) -> bool:
    return (
        (fault.seconds is None or age < fault.seconds)
        and (not fault.operations or call.operation in fault.operations)
        and (fault.name is None or re.search(fault.name, call.name) is not None)
        and fault.client in (None, client)
        and (fault.action != "flip_byte" or call.carries_data)
    )
