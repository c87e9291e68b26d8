"""Says which phase, host and file a slow save is at."""

from __future__ import annotations

from typing import Callable

from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.runtime.waiting import Patience
from tfckpt_hooks.training.routes.base import Snapshot
from tfckpt_hooks.training.snapshot.copies import Shard


class SaveWatch:
    def __init__(
        self,
        snapshot: Snapshot,
        shards: list[Shard],
        silent_hosts: Callable[[], list[str]],
        writer: BackgroundPublisher,
    ) -> None:
        self.snapshot = snapshot
        self._shards = shards
        self._silent_hosts = silent_hosts
        self._writer = writer
        self.patience = Patience(
            writer.clock,
            writer.settings.retry.deadline,
            self._describe,
            lambda: snapshot.last_progress,
        )

    def _describe(self) -> str:
        snapshot = self.snapshot
        where = f"step {snapshot.step} is in its {snapshot.phase} phase"
        # A silent host holds up every shard, so the list of unfinished ones would not show it.
        silent = [self._name(host) for host in self._silent_hosts()]
        if silent:
            return f"{where}; no answer from {'; '.join(silent)}"
        if snapshot.phase == "snapshot":
            return where
        return f"{where}, at {'; '.join(snapshot.unfinished()) or self._writer.stage.steps}"

    def _name(self, host: str) -> str:
        return "; ".join(str(shard) for shard in self._shards if shard.host_name == host) or host
