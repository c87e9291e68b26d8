"""What both kinds of push share."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.cli.connection import Connection
from tfckpt_hooks.cli.inventory import Inventory
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.publish import mend
from tfckpt_hooks.publish.upload import Transfer, Uploader


class Outcome(NamedTuple):
    published: list[int]
    present: list[int]  # Found in DIR already.
    latest: int | None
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


def diagnose_destination(connection: Connection, inventory: Inventory) -> mend.Diagnosis:
    """Refuses a run in mid-rollback: carrying one out needs a plan and --yes."""
    diagnosis = mend.diagnose(connection.store, inventory.stored, inventory.steps)
    if diagnosis.rolled_back:
        raise CheckpointError(
            f"The state file of {connection.location} asks for a rollback that has not been "
            "carried out, so nothing was pushed. Run `tfckpt repair` on it first."
        )
    return diagnosis
