"""Writes some of a checkpoint's tensors as a smaller checkpoint, or as safetensors."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.formats import crc, names, safetensors
from tfckpt_hooks.formats.index import Index, serialize_index
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.formats.tensors import Tensor
from tfckpt_hooks.operations.destination import Destination, NewFile, Taken, open_destination
from tfckpt_hooks.operations.progress import reporting
from tfckpt_hooks.operations.push.source import (
    OPERATIVE_CONFIG,
    Chosen,
    choosing_and_holding,
    read_config,
)
from tfckpt_hooks.operations.results import ExportResult, OnProgress
from tfckpt_hooks.operations.tensors import Selection, ranges_of, read_tensors
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import Checkpoint
from tfckpt_hooks.run.reader import reader_of
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.storage.store import read_file_range
from tfckpt_hooks.transfer.download import Downloader, require_room
from tfckpt_hooks.transfer.scan import ByteRange

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # Without it a tf.train.Checkpoint restores nothing.
_SAFETENSORS = ".safetensors"
_FILE_TYPES = (
    "7z bin bz2 csv engine flax ggml gguf gz h5 hdf hdf5 index joblib json keras mat meta mlmodel "
    "mlpackage msgpack nemo npy npz onnx parquet pb pbtxt pdparams pickle pkl pt pth safetensor "
    "safetensors sft tar tflite tgz txt xz zip zst"
)


class _File(NamedTuple):
    """A file to make: a header, then tensors."""

    name: str
    header: bytes
    tensors: Sequence[tuple[Tensor, int]] = ()  # With their offsets.
    ranges: Sequence[ByteRange] = ()  # In the order of the file.

    @property
    def size(self) -> int:
        return len(self.header) + sum(byte_range.size for byte_range in self.ranges)

    def describe(self, work: Path | None = None) -> NewFile:
        """Gives its size and CRC. Where slices are joined, the CRC takes the file in `work`."""
        if not any(byte_range.scatter for byte_range in self.ranges):
            pieces = [(byte_range.crc, byte_range.size) for byte_range in self.ranges]
            checksum = crc.concatenate([(crc.crc32c(self.header), len(self.header)), *pieces])
            return NewFile(self.name, self.size, checksum)
        found = _crc_in(work / self.name, 0, self.size) if work else None
        return NewFile(self.name, self.size, found)


class Export:
    def __init__(
        self,
        connection: Connection,
        selection: Selection,
        progress: OnProgress,
        format: str | None = None,
        vocabulary: str | os.PathLike[str] | None = None,
        dtype: str | None = None,
    ) -> None:
        self._connection, self._reader = connection, reader_of(connection, integrity.SIZES)
        self._selection = selection
        self._progress = progress

    def write(self, out: Location, choice: str | None, every: bool) -> ExportResult:
        is_one_file = out.path.rstrip("/").lower().endswith(_SAFETENSORS)
        with choosing_and_holding(self._connection, self._reader, choice, every) as chosen:
            files = (self._write_safetensors if is_one_file else self._write_folder)(chosen, out)
        tensors = sorted({tensor.name for file in files for tensor, _ in file.tensors})
        exported = tuple(checkpoint.prefix for checkpoint in chosen.checkpoints)
        return ExportResult(str(out), exported, tuple(tensors), sum(file.size for file in files))

    def _write_safetensors(self, chosen: Chosen, out: Location) -> list[_File]:
        checkpoint, *others = chosen.checkpoints
        if others:
            raise SettingError("A .safetensors file holds one checkpoint. Choose it with --step.")
        index, tensors = read_tensors(self._reader, checkpoint)
        tensors = self._selection.of(tensors)
        objections = zip(tensors, map(safetensors.objection_to, tensors))
        refused = [f"{tensor.name} {why}" for tensor, why in objections if why]
        if refused:
            raise CheckpointError(
                f"safetensors cannot hold every tensor: {some_of(refused)}. Use --exclude."
            )
        folder, _, name = str(out).rpartition("/")
        file = self._plan(checkpoint, index, name, *safetensors.lay_out(tensors))
        with open_destination(self._connection, f"{folder}/", name, self._progress) as destination:
            self._make(destination, [file])
            destination.place([file.describe(destination.work)])
        return [file]

    def _write_folder(self, chosen: Chosen, out: Location) -> list[_File]:
        require_folder_name(out)
        require_restorable(out)
        if os.path.isfile(str(out)):
            raise Taken(out)
        prefixes = [checkpoint.prefix for checkpoint in chosen.checkpoints]
        latest = chosen.latest or prefixes[-1]
        listed = State(latest, (*(prefix for prefix in prefixes if prefix != latest), latest))
        shards = [self._plan_shard(checkpoint) for checkpoint in chosen.checkpoints]
        config, state = read_config(self._reader), _File(names.STATE, serialize_state(listed))
        with open_destination(self._connection, str(out), "", self._progress) as destination:
            work, indexes = destination.work, [f"{prefix}.{names.INDEX}" for prefix in prefixes]
            for name, shard in zip(indexes, shards):
                if destination.has(name) and not destination.has(shard.name):
                    raise Taken(f"{out}/{name}")
            configs = [] if config is None else [_File(OPERATIVE_CONFIG, config)]
            configs = [file for file in configs if not destination.has(file.name)]
            self._make(destination, [*configs, *shards, state])
            files = [file.describe() for file in configs]
            for name, shard in zip(indexes, shards):
                index = _File(name, serialize_index(_index_of(shard, work)))
                (work / index.name).write_bytes(index.header)
                files.append(shard.describe(work)._replace(useless_without=index.name))
                files.append(index.describe())
            destination.place([*files, state.describe()])
        return shards

    def _plan_shard(self, checkpoint: Checkpoint) -> _File:
        index, tensors = read_tensors(self._reader, checkpoint)
        placed, at = [], 0
        for tensor in self._selection.of(tensors, [_OBJECT_GRAPH]):
            placed.append((tensor, at))
            at += tensor.size
        name = f"{checkpoint.prefix}.{names.data_suffix(0, 1)}"
        return self._plan(checkpoint, index, name, b"", placed)

    def _plan(
        self,
        checkpoint: Checkpoint,
        index: Index,
        name: str,
        header: bytes,
        placed: list[tuple[Tensor, int]],
    ) -> _File:
        stored = ranges_of(self._reader, checkpoint, index, [tensor for tensor, _ in placed])
        ranges = []
        for tensor, offset in placed:
            is_joined = tensor.entry.slices and tensor.is_joinable
            for part in tensor.parts:
                scatter = functools.partial(tensor.runs, part) if is_joined else None
                ranges.append(stored[part.key]._replace(offset=offset, scatter=scatter))
                offset += 0 if is_joined else part.entry.size
        return _File(name, header, placed, ranges)

    def _make(self, destination: Destination, files: Sequence[_File]) -> None:
        """Writes, in the work folder, those that the destination does not hold yet."""
        connection, work = self._connection, destination.work
        missing = [file for file in files if not destination.has_same(file.describe())]
        destination.keep_only([file.name for file in missing if file.ranges])
        size = sum(file.size for file in missing)
        require_room(work, size, (work / file.name for file in missing))
        for file in missing:
            (work / file.name).touch()
            with open(work / file.name, "rb+") as output:
                output.write(file.header)
                output.truncate(file.size)
        ranges = [s._replace(path=work / file.name) for file in missing for s in file.ranges]
        size = sum(byte_range.size for byte_range in ranges)
        with reporting(connection.clock, self._progress, "Downloading", size) as progress:
            downloader = Downloader(connection.store, connection.pool, progress)
            downloader.fetch(ranges, destination.journal)


def require_folder_name(out: Location) -> None:
    """Refuses to make a folder whose name promises a file of some other format."""
    _, dot, ending = out.path.rstrip("/").rpartition(".")
    if dot and ending.lower() in _FILE_TYPES.split() and not os.path.isdir(str(out)):
        raise SettingError(
            f"{out} is named like a .{ending} file, and this would write a folder. The formats are "
            "a TensorFlow checkpoint folder and, with `tfckpt export`, a .safetensors file."
        )


def _index_of(shard: _File, work: Path) -> Index:
    index = Index(1, {})
    for tensor, offset in shard.tensors:
        if tensor.entry.slices and tensor.is_joinable:
            checksum = _crc_in(work / shard.name, offset, tensor.size)
            joined = tensor.entry._replace(offset=offset, size=tensor.size, crc=checksum, slices=())
            index.entries[tensor.key] = joined
            continue
        index.entries[tensor.key] = tensor.entry
        for key, entry, _ in tensor.parts:
            index.entries[key] = entry._replace(shard=0, offset=offset)
            offset += entry.size
    return index


def _crc_in(path: Path, start: int, size: int) -> int:
    return crc.crc32c_of_chunks(read_file_range(path, start, start + size))
