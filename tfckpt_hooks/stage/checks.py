"""Checks a staged step against its manifest, and makes a manifest from its files alone."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Callable

from tfckpt_hooks.errors import SourceError
from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import Index, check_index_size, parse_index
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint, StagedFile, may_accompany
from tfckpt_hooks.formats.rereading import Evidence, read_until_agreed
from tfckpt_hooks.formats.segments import by_final_file
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat
from tfckpt_hooks.policy.pacing import RateLimit, part_size
from tfckpt_hooks.policy.retry import retry_at_once
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage.segment_search import find_segments
from tfckpt_hooks.stage.stage import step_in
from tfckpt_hooks.storage.store import crc_of_file


def find_local_damage(staged: StagedCheckpoint, read: bool = True) -> str | None:
    """Says which staged file is not as the manifest says. Unless `read`, it goes by sizes."""

    def attempt(evidence: Evidence) -> None:
        if evidence.note(_describe(path).crc) != file.crc:
            raise FormatError

    for file in (file for file in (*staged.files, *staged.companions) if file.remote is None):
        path = staged.save.path_of(file.suffix)
        if not path.is_file() or path.stat().st_size != file.size:
            return f"its file {file.suffix} is missing or cut short"
        try:
            if read:
                read_until_agreed(attempt)
        except FormatError:
            return f"its file {file.suffix} fails its checksum"
    return None


def find_missing_shard(reader: RunReader, staged: StagedCheckpoint) -> str | None:
    for file, segments in by_final_file(staged.files).items():
        gone = [
            s.remote for s in segments if s.remote and not reader.matches(reader.stat(s.remote), s)
        ]
        if gone and not reader.matches(reader.stat(f"{staged.save.prefix}.{file.suffix}"), file):
            return f"its shard {reader.url(gone[0])} is gone"
    return None


def find_contradiction(staged: StagedCheckpoint) -> str | None:
    """Says where the manifest disagrees with the step's own index. It reads no tensor."""
    try:
        index = _read_index(staged.save.path_of(names.INDEX))
    except UnknownFormat:
        return None
    except (FormatError, OSError):
        return f"its file {names.INDEX} is missing or damaged"
    listed = {f.suffix: f for f in by_final_file(staged.files) if f.suffix.startswith("data-")}
    for number, contents in enumerate(index.by_shard()):
        suffix = names.data_suffix(number, index.shard_count)
        file = listed.pop(suffix, None)
        if file is None:
            return f"its manifest lacks {suffix}"
        plain = all(entry.crc_covers_stored_bytes for _, entry in contents)
        plain &= sum(entry.size for _, entry in contents) == file.size
        if file.size != bundle.shard_size(contents) or (
            plain and file.crc != bundle.shard_crc(contents, lambda start, end: ())
        ):
            return f"its manifest and its index disagree on {suffix}"
    return f"its index does not know {min(listed)}" if listed else None


def rebuild_manifest(
    folder: Path, run_id: str, prefix_for: Callable[[int], str], reader: RunReader
) -> StagedCheckpoint | None:
    """Makes a manifest, if the folder has an index and every shard in that can be found."""
    try:
        index = _read_index(folder / names.INDEX)
        size = part_size(sum(e.size for e in index.entries.values()), RateLimit().max_concurrency)
        step, time = step_in(folder), (folder / names.INDEX).stat().st_mtime
        save = SaveAttempt(
            prefix_for(step), step, folder.name.partition("-")[2], time, size, folder
        )
        files = find_segments(save, index, reader)
    except (FormatError, FileNotFoundError):
        return None
    files += [_describe(folder / s) for s in (names.INDEX, names.META) if (folder / s).is_file()]
    others = [p for p in folder.iterdir() if may_accompany(save, StagedFile(p.name, 0, 0))]
    others.sort(key=lambda path: (path.name.startswith(names.STATE), path.name))
    return StagedCheckpoint(run_id, save, tuple(sorted(files)), tuple(map(_describe, others)))


def _read_index(path: Path) -> Index:
    check_index_size(path.stat().st_size)
    read = functools.partial(retry_at_once, path.read_bytes, (OSError,))
    return read_until_agreed(lambda evidence: parse_index(evidence.note(read())))


def _describe(path: Path) -> StagedFile:
    size = path.stat().st_size
    checksum = retry_at_once(lambda: crc_of_file(path, 0, size), (SourceError,))
    return StagedFile(path.name, size, checksum)
