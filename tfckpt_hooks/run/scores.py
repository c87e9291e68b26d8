"""Records and reads checkpoints' scores. Anyone may record them, so it takes no ownership.

A record's name has the CRC of the index, so that it never counts for other weights of that step.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Iterable, Mapping

from tfckpt_hooks.errors import CheckpointError, NotFound
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.policy.units import count, some_of
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import despite_races, update
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.store import ObjectInfo, Store

Scores = Mapping[str, float]

_MERGE_TRIES = 60  # Dozens of evaluators may score one checkpoint at the same moment.
_BYTES_AT_ONCE = 2 * 2**20
_MEMORY_BYTES = 64 * 2**20  # For the scores of all checkpoints together.
_BYTES_A_SCORE = 70  # Besides its name.


def add_scores(store: Store, reader: RunReader, checkpoint: Checkpoint, new: Scores) -> Scores:
    """Adds to a checkpoint's scores, and returns all that it has now."""
    scores = checked = records.check_scores(new)

    def merge(record: ObjectInfo | None) -> bytes | None:
        nonlocal scores
        old = records.parse_scores(reader.read_record(record))
        scores = {**old, **checked}
        return None if scores == old else records.serialize_scores(scores)

    update(store, _record_name(reader, checkpoint), merge, _MERGE_TRIES)
    return scores


def scores_of(reader: RunReader, checkpoint: Checkpoint) -> Scores:
    return _parse_if_known(_read_anew(reader, _record_name(reader, checkpoint)))


def read_scores(
    reader: RunReader, pool: ThreadPool, checkpoints: Iterable[Checkpoint], metric: str | None
) -> dict[str, Scores]:
    """Returns scores by prefix. Those over the memory limit are left out, but never `metric`."""

    def read(listed: ObjectInfo) -> bytes:
        try:
            return reader.read_record(listed)
        except NotFound:  # An evaluator has added to it since the listing.
            return _read_anew(reader, listed.name)

    stored = {info.name: info for info in reader.objects(names.METRICS)}
    scored = set(map(names.checkpoint_of, stored))
    found: list[tuple[str, ObjectInfo]] = []
    for one in (one for one in checkpoints if one.index_file and one.prefix in scored):
        with contextlib.suppress(NotFound, KeyError):  # It is gone, or the record is another's.
            found.append((one.prefix, stored[_record_name(reader, one)]))
    scores: dict[str, Scores] = {}
    room, left_out = _MEMORY_BYTES, 0
    at_once = _BYTES_AT_ONCE // max([1, *(info.size for _, info in found)]) or 1
    for start in range(0, len(found), at_once):
        batch = found[start : start + at_once]
        data = pool.run_all(functools.partial(read, info) for _, info in batch)
        for (prefix, _), own in zip(batch, map(_parse_if_known, data)):
            size = sum(_BYTES_A_SCORE + sys.getsizeof(name) for name in own)
            if size > room:
                own, size, left_out = {n: v for n, v in own.items() if n == metric}, 0, left_out + 1
            scores[prefix], room = own, room - size
    if left_out:
        logger.warning(
            "The run's scores take over 64 MiB, so those of %s are left out, but for the one that "
            "keep_best goes by. Record fewer.",
            count(left_out, "checkpoint"),
        )
    return scores


def describe_unknown_metric(metric: str, scores: Mapping[str, Scores]) -> str | None:
    """Returns a complaint if there are scores, and none of them is named `metric`."""
    known = sorted({name for own in scores.values() for name in own})
    if metric in known or not known:
        return None
    return f"No checkpoint has a score named {metric!r}. There are: {some_of(known, 30)}."


def _read_anew(reader: RunReader, name: str) -> bytes:
    return despite_races(lambda: reader.read_record(reader.stat(name)))


def _parse_if_known(data: bytes) -> Scores:
    """Parses scores. A newer release's record gives none, since it must not stop training."""
    try:
        return records.parse_scores(data)
    except CheckpointError as error:
        logger.warning("%s", error)
        return {}


def _record_name(reader: RunReader, checkpoint: Checkpoint) -> str:
    assert checkpoint.index_file is not None
    return f"{names.METRICS}{checkpoint.prefix}@{reader.crc_of(checkpoint.index_file):08x}"
