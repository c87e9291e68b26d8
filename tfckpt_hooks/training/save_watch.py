"""Says which phase, host and file a slow save is at."""

from __future__ import annotations

from typing import Callable

from tfckpt_hooks.publish.patience import Patience
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.training.capture import Capture
from tfckpt_hooks.training.snapshot import Shard


class SaveWatch:
    def __init__(
        self,
        capture: Capture,
        shards: list[Shard],
        silent_hosts: Callable[[], list[str]],
        writer: Writer,
    ) -> None:
        self.capture = capture
        self._shards = shards
        self._silent_hosts = silent_hosts
        self._writer = writer
        self.patience = Patience(
            writer.clock,
            writer.settings.retry.deadline,
            self._describe,
            lambda: capture.last_progress,
        )

    def _describe(self) -> str:
        capture = self.capture
        where = f"step {capture.step} is in its {capture.phase} phase"
        # A silent host holds up every shard, so the list of unfinished ones would not show it.
        silent = [self._name(host) for host in self._silent_hosts()]
        if silent:
            return f"{where}; no answer from {'; '.join(silent)}"
        if capture.phase == "snapshot":
            return where
        return f"{where}, at {'; '.join(capture.unfinished()) or self._writer.stage.steps}"

    def _name(self, host: str) -> str:
        return "; ".join(str(shard) for shard in self._shards if shard.host_name == host) or host
