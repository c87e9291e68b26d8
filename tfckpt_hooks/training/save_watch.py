"""Says which phase, host and file a slow save is at."""

from __future__ import annotations

import concurrent.futures
import functools
from concurrent.futures import Future
from typing import Any

from tfckpt_hooks.publish.patience import Patience
from tfckpt_hooks.publish.workers import in_background
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.training.capture import Capture
from tfckpt_hooks.training.snapshot import Snapshot

_PING_WAIT = 5.0


class SaveWatch:
    def __init__(self, capture: Capture, snapshot: Snapshot, writer: Writer) -> None:
        self.capture = capture
        self._snapshot = snapshot
        self._writer = writer
        self._pings: dict[str, Future[Any]] = {}
        self.patience = Patience(
            writer.clock,
            writer.settings.retry.deadline,
            self._describe,
            lambda: capture.last_progress,
        )

    def _describe(self) -> str:
        capture = self.capture
        where = f"step {capture.step} is in its {capture.phase} phase"
        if capture.phase == "snapshot":
            silent = self._silent_shards()
            return f"{where}; no answer from {'; '.join(silent)}" if silent else where
        return f"{where}, at {'; '.join(capture.unfinished()) or self._writer.stage.steps}"

    def _silent_shards(self) -> list[str]:
        """The snapshot is one run over all hosts, so each is asked on its own."""
        for host, ping in self._snapshot.pings.items():
            if host not in self._pings or self._pings[host].done():
                self._pings[host] = in_background("ping", functools.partial(self.capture.run, ping))
        concurrent.futures.wait(self._pings.values(), _PING_WAIT)
        silent = {host for host, ping in self._pings.items() if not ping.done() or ping.exception()}
        return [str(shard) for shard in self._snapshot.shards if shard.host in silent]
