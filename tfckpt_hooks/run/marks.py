"""What tells a commit of ours that was cut short from a checkpoint that someone else put there.

Before its first final name, a commit writes an empty object among its parts. The name holds the
index's CRC and the state file's generation, so it counts for nothing once either has changed.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.manifest import StagedCheckpoint

_MARK = re.compile(
    rf"{re.escape(names.PARTS)}([0-9]{{1,19}})-\w+/commit-([0-9]{{1,20}})-([0-9a-f]{{8}})"
)


class Mark(NamedTuple):
    step: int
    state_generation: int
    index_crc: int | None


def mark_name(staged: StagedCheckpoint, state_generation: int) -> str:
    return f"{staged.save.parts}commit-{state_generation}-{staged.index_file.crc:08x}"


def parse(name: str) -> Mark | None:
    match = _MARK.fullmatch(name)
    return Mark(int(match[1]), int(match[2]), int(match[3], 16)) if match else None
