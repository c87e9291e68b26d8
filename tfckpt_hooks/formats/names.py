"""The names in a `model_dir`: TensorFlow's, and ours under `.tfckpt/`."""

from __future__ import annotations

import re
from typing import NamedTuple

STATE = "checkpoint"
DEFAULT_BASENAME = "model.ckpt"
INDEX = "index"
META = "meta"
GRAPH = "graph.pbtxt"

OURS = ".tfckpt/"
OWNER = OURS + "owner"
PARTS = OURS + "parts/"
PINS = OURS + "pins/"
HOLDS = OURS + "holds/"
METRICS = OURS + "metrics/"
REQUESTS = OURS + "requests/"
STATUS = OURS + "status"
JOURNAL = OURS + "journal/"
ASIDE = OURS + "aside/"
NONFINITE = ASIDE + "nonfinite-"
TEMP = OURS + "tmp/"

NO_STEP = -1  # Of a checkpoint whose name ends in no number.
_NUMBERED = re.compile(r"([^/]+)-([0-9]{1,19})")
# macOS leaves a "._" twin of every file that it copies to another file system.
_FILE = re.compile(r"(?!\._)([^/]*)\.(index|meta|data-[0-9]{5}-of-[0-9]{5})")
_SEGMENT = re.compile(r"(?<=-of-[0-9]{5})\.[0-9]{5}\Z")
_V1_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}\Z")
_V1_PATTERN = re.compile(r"-\?{5}-of-[0-9]{5}\Z")


class FileName(NamedTuple):
    """The pieces of a name such as `model.ckpt-100.data-00000-of-00002`."""

    prefix: str  # model.ckpt-100
    basename: str  # model.ckpt
    step: int
    suffix: str  # data-00000-of-00002


def data_suffix(shard: int, shard_count: int) -> str:
    return f"data-{shard:05d}-of-{shard_count:05d}"


def final_suffix(staged: str) -> str:
    """Returns the suffix that a staged file's bytes get. A segment has its position after that."""
    return _SEGMENT.sub("", staged)


def parse_any_file_name(name: str) -> FileName | None:
    match = _FILE.fullmatch(name)
    return FileName(match[1], *split_prefix(match[1]), match[2]) if match else None


def parse_file_name(name: str) -> FileName | None:
    """Parses the name of a numbered checkpoint's file."""
    parsed = parse_any_file_name(name)
    return parsed if parsed and parsed.step != NO_STEP else None


def split_prefix(prefix: str) -> tuple[str, int]:
    """Returns the basename and the number."""
    match = _NUMBERED.fullmatch(prefix)
    return (match[1], int(match[2])) if match else (prefix, NO_STEP)


def split_path(path: str) -> tuple[str, str]:
    """Returns the folder, with its last separator, and the prefix, also of a Windows path."""
    cut = max(path.rfind("/"), path.rfind("\\")) + 1
    return path[:cut], _V1_PATTERN.sub("", path[cut:])


def prefix_of(path: str) -> str:
    return split_path(path)[1]


def step_of(path: str) -> int:
    """Returns the number that a state file's path ends in, or NO_STEP."""
    return split_prefix(prefix_of(path))[1]


def checkpoint_of(record: str) -> str:
    """Returns the prefix in the name of a hold, or of a record of scores."""
    return record.rpartition("/")[2].rpartition("@")[0]


def v1_prefix(name: str) -> str:
    """Returns the prefix of a V1 file, which is its name less any shard's numbers."""
    return _V1_SHARD.sub("", name)
