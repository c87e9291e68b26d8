"""Checks a staged step against its manifest, and makes a manifest from its files alone."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Callable

from tfckpt_hooks.errors import SourceError
from tfckpt_hooks.formats import bundle, names
from tfckpt_hooks.formats.index import Index, ShardContents, check_index_size, parse_index
from tfckpt_hooks.formats.manifest import SaveAttempt, StagedCheckpoint, StagedFile, may_accompany
from tfckpt_hooks.formats.rereading import Evidence, read_until_agreed
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat
from tfckpt_hooks.policy.pacing import RateLimit, part_size
from tfckpt_hooks.policy.retry import retry_at_once
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.stage.stage import step_in
from tfckpt_hooks.storage.store import Body, read_file_range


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
    for file in staged.files:
        if file.remote is not None:
            places = (file.remote, f"{staged.save.prefix}.{file.suffix}")
            if not any(reader.matches(reader.stat(name), file) for name in places):
                return f"its shard {reader.url(file.remote)} is gone"
    return None


def find_contradiction(staged: StagedCheckpoint) -> str | None:
    """Says where the manifest disagrees with the step's own index. It reads no tensor."""
    try:
        index = _read_index(staged.save.path_of(names.INDEX))
    except UnknownFormat:
        return None
    except (FormatError, OSError):
        return f"its file {names.INDEX} is missing or damaged"
    listed = {file.suffix: file for file in staged.files if file.suffix.startswith("data-")}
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
        files = [
            _find_shard(save, names.data_suffix(number, index.shard_count), contents, reader)
            for number, contents in enumerate(index.by_shard())
        ]
    except (FormatError, FileNotFoundError):
        return None
    files += [_describe(folder / s) for s in (names.INDEX, names.META) if (folder / s).is_file()]
    others = [p for p in folder.iterdir() if may_accompany(save, StagedFile(p.name, 0, 0))]
    others.sort(key=lambda path: (path.name.startswith(names.STATE), path.name))
    return StagedCheckpoint(run_id, save, tuple(sorted(files)), tuple(map(_describe, others)))


def _find_shard(
    save: SaveAttempt, suffix: str, contents: ShardContents, reader: RunReader
) -> StagedFile:
    path, size = save.folder / suffix, bundle.shard_size(contents)
    if path.is_file() and path.stat().st_size == size:
        checksum = bundle.shard_crc(contents, functools.partial(read_file_range, path))
        return StagedFile(suffix, size, checksum)
    for info in reader.objects(f"{save.parts}shard"):
        if not reader.find_shard_damage(info, contents):
            return StagedFile(suffix, size, reader.crc_of(info), info.name)
    # A commit that was cut short may have moved it to its final name.
    placed = reader.stat(f"{save.prefix}.{suffix}")
    if placed and not reader.find_shard_damage(placed, contents):
        return StagedFile(suffix, size, reader.crc_of(placed), f"{save.parts}placed-{suffix}")
    raise FileNotFoundError(path)


def _read_index(path: Path) -> Index:
    check_index_size(path.stat().st_size)
    read = functools.partial(retry_at_once, path.read_bytes, (OSError,))
    return read_until_agreed(lambda evidence: parse_index(evidence.note(read())))


def _describe(path: Path) -> StagedFile:
    size = path.stat().st_size
    checksum = retry_at_once(lambda: Body.of_file(path, 0, size).crc, (SourceError,))
    return StagedFile(path.name, size, checksum or 0)
