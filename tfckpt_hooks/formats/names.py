"""The names in a `model_dir`: TensorFlow's, and ours under `.tfckpt/`."""

from __future__ import annotations

import re
from typing import NamedTuple

STATE = "checkpoint"
DEFAULT_BASENAME = "model.ckpt"
INDEX = "index"
META = "meta"

OURS = ".tfckpt/"
OWNER = OURS + "owner"
PARTS = OURS + "parts/"
PINS = OURS + "pins/"
ASIDE = OURS + "aside/"
TEMP = OURS + "tmp/"

_PREFIX = r"([^/]+)-([0-9]{1,19})"
_FILE = re.compile(rf"({_PREFIX})\.(index|meta|data-[0-9]{{5}}-of-([0-9]{{5}}))")


class FileName(NamedTuple):
    """The pieces of a name such as `model.ckpt-100.data-00000-of-00002`."""

    prefix: str  # model.ckpt-100
    basename: str  # model.ckpt
    step: int
    suffix: str  # data-00000-of-00002
    shard_count: int | None


def data_suffix(shard: int, shard_count: int) -> str:
    return f"data-{shard:05d}-of-{shard_count:05d}"


def parse_file_name(name: str) -> FileName | None:
    match = _FILE.fullmatch(name)
    if not match:
        return None
    prefix, basename, step, suffix, shard_count = match.groups()
    return FileName(prefix, basename, int(step), suffix, int(shard_count) if shard_count else None)


def parse_prefix(path: str) -> FileName | None:
    """Reads a path from a state file. Its folder is ignored, since runs get copied."""
    return parse_file_name(f"{path.rpartition('/')[2]}.{INDEX}")
