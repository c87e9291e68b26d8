"""What a training measurement is asked to do."""

from __future__ import annotations

import dataclasses

from tfckpt_hooks.testing import FaultPlan

COLUMNS = 1024
_ROW_BYTES = 4 * COLUMNS


@dataclasses.dataclass(frozen=True)
class Job:
    size: int
    variables: int = 32
    contender: str = "ours"
    faults: FaultPlan | None = (
        None  # Set just before each measured save, each time with a new seed.
    )
    faults_at_start: bool = False
    saves: int = 1
    route: str = "auto"
    large_pod: bool = False  # With the limits of large_pod.gin.
    workers: int = 0
    chunks_per_connection: int = 1  # For transfer_manager.
    idle: float = 0.0
    resource: bool = True
    steps_before: int = 7

    @property
    def shape(self) -> tuple[int, int]:
        return self.size // self.variables // _ROW_BYTES, COLUMNS
