"""The most recent requests, those still under way included."""

from __future__ import annotations

import collections
import threading
import time
from typing import Any

from tfckpt_hooks.testing._server.calls import Call
from tfckpt_hooks.testing._server.wire import Traffic

_CAPACITY = 100_000


class RequestLog:
    def __init__(self) -> None:
        self._entries: collections.deque[tuple[dict[str, Any], Traffic]]
        self._entries = collections.deque(maxlen=_CAPACITY)
        self._lock = threading.Lock()

    def add(self, call: Call, client: str, fault: str | None, traffic: Traffic) -> None:
        facts = {
            "time": time.time(),
            "client": client,
            "operation": call.operation,
            "bucket": call.bucket,
            "name": call.name,
            "fault": fault,
        }
        with self._lock:
            self._entries.append((facts, traffic))

    def rows(self, *, clear: bool) -> list[dict[str, Any]]:
        """Returns the fields of a `Request` for each entry."""
        with self._lock:
            entries = list(self._entries)
            if clear:
                self._entries.clear()
        return [{**facts, **vars(traffic)} for facts, traffic in entries]
