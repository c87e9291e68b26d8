"""What both kinds of push share."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.run.checkpoint import family
from tfckpt_hooks.run.diagnosis import Diagnosis, diagnose
from tfckpt_hooks.transfer.upload import Transfer, Uploader


class Outcome(NamedTuple):
    """Checkpoints are given by their prefixes."""

    published: list[str]
    present: list[str]  # Found in DIR already.
    latest: str | None
    problems: list[str]


class UploadMeter:
    """Bytes that are up, over several steps. The uploader knows only of the current one."""

    def __init__(self, uploader: Uploader) -> None:
        self._uploader = uploader
        self._finished: tuple[int, Transfer | None] = (0, None)

    def step_done(self, size: int) -> None:
        self._finished = (self._finished[0] + size, self._uploader.current)

    def value(self) -> int:
        (size, last), current = self._finished, self._uploader.current
        return size + (current.sent if current and current is not last else 0)


def diagnose_destination(
    connection: Connection, inventory: Inventory, basename: str | None = None
) -> Diagnosis:
    """Refuses a run in mid-rollback: carrying one out needs a plan and --yes."""
    basename = basename or inventory.basename
    steps = family(inventory.checkpoints, basename)
    diagnosis = diagnose(connection.examiner, inventory.stored, steps, basename)
    if diagnosis.rolled_back:
        raise CheckpointError(
            f"The state file of {connection.location} asks for a rollback that has not been "
            "carried out, so nothing was pushed. Run `tfckpt repair` on it first."
        )
    return diagnosis
