"""Writes a checkpoint's tensors as a smaller checkpoint, as safetensors, or for transformers."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple, Sequence

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import crc, names, safetensors
from tfckpt_hooks.formats.index import Index, serialize_index
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.formats.tensors import OBJECT_GRAPH, Tensor, is_optimizer_state
from tfckpt_hooks.operations import convert
from tfckpt_hooks.operations.convert import Checksums, Conversion, Converter, Job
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
from tfckpt_hooks.storage.store import crc_of_file
from tfckpt_hooks.transfer.download import Downloader, Journal, require_room
from tfckpt_hooks.transfer.scan import ByteRange

_SAFETENSORS = ".safetensors"
_HUGGINGFACE = "huggingface"
_T5_WEIGHT = "/block_000/layer_000/SelfAttention/q"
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
    ranges: Sequence[ByteRange] = ()  # Those that are copied, in the order of the file.
    jobs: Sequence[Job] = ()  # The tensors that are converted.

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.size for tensor, _ in self.tensors)

    def describe(self, work: Path | None = None, converted: Checksums | None = None) -> NewFile:
        """Returns the file's size and CRC. That of changed bytes is known only once it is made."""
        if any(byte_range.scatter for byte_range in self.ranges) or (self.jobs and not converted):
            found = crc_of_file(work / self.name, 0, self.size) if work else None
            return NewFile(self.name, self.size, found)
        pieces = [(0, crc.crc32c(self.header), len(self.header))]
        pieces += [(one.offset, one.crc, one.size) for one in self.ranges]
        if work and converted:
            for (_, target, _), _, path, offset in self.jobs:
                pieces.append((offset, converted[work / path, offset], target.size))
        return NewFile(self.name, self.size, crc.concatenate(one[1:] for one in sorted(pieces)))


class Export:
    def __init__(
        self,
        connection: Connection,
        selection: Selection,
        progress: OnProgress,
        format: str | None = None,
        vocabulary: str | os.PathLike[str] | None = None,
        dtype: str | None = None,
        shard_bytes: int = 2 * 10**9,
    ) -> None:
        if format not in (None, _HUGGINGFACE):
            raise SettingError(
                f"The format {format!r} is unknown. Give {_HUGGINGFACE}, or leave it out for a "
                "TensorFlow folder or a .safetensors file, as OUT's name says."
            )
        if vocabulary is not None and not format:
            raise SettingError(f"--vocabulary needs --format {_HUGGINGFACE}.")
        if dtype not in (None, *convert.CASTABLE):
            raise SettingError(f"The dtype {dtype!r} is none of {some_of(convert.CASTABLE)}.")
        self._connection, self._reader = connection, reader_of(connection, integrity.SIZES)
        self._selection = selection
        self._progress = progress
        self._format, self._vocabulary, self._dtype = format, vocabulary, dtype
        self._shard_bytes = shard_bytes

    def write(self, out: Location, choice: str | None, every: bool) -> ExportResult:
        is_one_file = out.path.rstrip("/").lower().endswith(_SAFETENSORS)
        write = self._write_safetensors if is_one_file else self._write_folder
        with choosing_and_holding(self._connection, self._reader, choice, every) as chosen:
            files = (self._write_huggingface if self._format else write)(chosen, out)
        tensors = sorted({tensor.name for file in files for tensor, _ in file.tensors})
        exported = tuple(checkpoint.prefix for checkpoint in chosen.checkpoints)
        size = sum(file.size for file in files)
        return ExportResult(str(out), exported, tuple(tensors), size, chosen.problems)

    def _write_safetensors(self, chosen: Chosen, out: Location) -> list[_File]:
        checkpoint = _only(chosen, "A .safetensors file")
        index, every = read_tensors(self._reader, checkpoint)
        tensors = self._selection.of(every)
        objections = zip(tensors, map(safetensors.objection_to, tensors))
        refused = [f"{tensor.name} {why}" for tensor, why in objections if why]
        if refused:
            raise CheckpointError(
                f"safetensors cannot hold every tensor: {some_of(refused)}. Use --exclude."
            )
        folder, _, name = str(out).rpartition("/")
        file = self._plan_safetensors(checkpoint, index, name, self._casts(tensors, every))
        with open_destination(self._connection, f"{folder}/", name, self._progress) as destination:
            destination.place(self._make(destination, [file]))
        if any(tensor.name.endswith(_T5_WEIGHT) for tensor in tensors):
            logger.warning(
                "These weights keep mesh's names and layout, so transformers would load none of "
                "them, and raise no error. For that, export with --format huggingface."
            )
        return [file]

    def _write_huggingface(self, chosen: Chosen, out: Location) -> list[_File]:
        with convert.importing_extra():
            from tfckpt_hooks.operations import huggingface
        checkpoint = _only(chosen, "A folder for transformers")
        require_folder_name(out)
        if os.path.isfile(str(out)):
            raise Taken(out)
        index, every = read_tensors(self._reader, checkpoint)
        weights = _weights_among(self._selection.of(every), every)
        model = huggingface.Model(self._reader, weights, self._dtype)
        shards, shard_index = model.shards(self._shard_bytes)
        small = {
            **model.tokenizer_files(self._connection, self._vocabulary),
            **shard_index,
            huggingface.CONFIG: model.config(),  # The last, since it makes the folder a model.
        }
        files = [
            self._plan_safetensors(checkpoint, index, *shard, format="pt")
            for shard in shards.items()
        ]
        files += [_File(*item) for item in small.items()]
        with open_destination(self._connection, str(out), "", self._progress) as destination:
            rival = huggingface.WEIGHTS if shard_index else huggingface.INDEX
            if destination.has(rival):  # It might be loaded in place of ours.
                raise Taken(f"{out}/{rival}")
            *rest, config = self._make(destination, files)
            destination.place(
                [*(one._replace(useless_without=config.name) for one in rest), config]
            )
        return files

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
            made = self._make(destination, [*shards, *configs, state])
            files = [file.describe() for file in configs]
            for name, shard, new in zip(indexes, shards, made):
                index = _File(name, serialize_index(_index_of(shard, work)))
                (work / index.name).write_bytes(index.header)
                files.append(new._replace(useless_without=index.name))
                files.append(index.describe())
            destination.place([*files, state.describe()])
        return shards

    def _plan_shard(self, checkpoint: Checkpoint) -> _File:
        index, every = read_tensors(self._reader, checkpoint)
        conversions = self._casts(self._selection.of(every, [OBJECT_GRAPH]), every)
        placed, at = [], 0
        for conversion in conversions:
            placed.append((conversion.target, at))
            at += conversion.target.size
        name = f"{checkpoint.prefix}.{names.data_suffix(0, 1)}"
        return self._locate(checkpoint, index, _File(name, b"", placed), conversions)

    def _plan_safetensors(
        self,
        checkpoint: Checkpoint,
        index: Index,
        name: str,
        conversions: list[Conversion],
        **metadata: str,
    ) -> _File:
        layout = safetensors.lay_out([one.target for one in conversions], **metadata)
        return self._locate(checkpoint, index, _File(name, *layout), conversions)

    def _casts(self, tensors: list[Tensor], every: list[Tensor]) -> list[Conversion]:
        """Plans each weight's cast. The optimizer's tiny numbers stay, or they could be lost."""
        weights = {one.key for one in _weights_among(tensors, every)} if self._dtype else ()
        return [convert.plan(one, self._dtype if one.key in weights else None) for one in tensors]

    def _locate(
        self, checkpoint: Checkpoint, index: Index, file: _File, conversions: list[Conversion]
    ) -> _File:
        """Adds where the bytes of the file's tensors are stored."""
        stored = ranges_of(self._reader, checkpoint, index, [one.source for one in conversions])
        by_key = {one.target.key: one for one in conversions}
        copied, jobs = [], []
        for target, offset in file.tensors:
            conversion, ranges = by_key[target.key], []
            tensor, at = conversion.source, 0 if conversion.changes_bytes else offset
            is_joined = tensor.entry.slices and tensor.is_joinable
            for part in tensor.parts:
                scatter = functools.partial(tensor.runs, part) if is_joined else None
                ranges.append(stored[part.key]._replace(offset=at, scatter=scatter))
                at += 0 if is_joined else part.entry.size
            if conversion.changes_bytes:
                jobs.append(Job(conversion, ranges, Path(file.name), offset))
            else:
                copied += ranges
        return file._replace(ranges=copied, jobs=jobs)

    def _make(self, destination: Destination, files: Sequence[_File]) -> list[NewFile]:
        """Writes, in the work folder, those that the destination lacks. Describes all."""
        connection, work = self._connection, destination.work
        missing = [file for file in files if not destination.has_same(file.describe())]
        destination.keep_only([file.name for file in missing if file.tensors])
        size = sum(file.size for file in missing)
        require_room(work, size, (work / file.name for file in missing))
        for file in missing:
            (work / file.name).touch()
            with open(work / file.name, "rb+") as output:
                output.write(file.header)
                output.truncate(file.size)
        ranges = [s._replace(path=work / file.name) for file in missing for s in file.ranges]
        jobs = [job._replace(path=work / job.path) for file in missing for job in file.jobs]
        size = sum(one.size for one in ranges) + sum(job.conversion.source.size for job in jobs)
        with reporting(connection.clock, self._progress, "Downloading", size) as progress:
            journal = Journal(destination.journal)
            converted = Converter(connection, progress, journal).run(jobs) if jobs else None
            downloader = Downloader(connection.store, connection.pool, progress)
            downloader.fetch(ranges, destination.journal)
        return [file.describe(work, converted) for file in files]


def _only(chosen: Chosen, holder: str) -> Checkpoint:
    if len(chosen.checkpoints) > 1:
        raise SettingError(f"{holder} holds one checkpoint. Choose it with --step.")
    return chosen.checkpoints[0]


def _weights_among(tensors: list[Tensor], every: list[Tensor]) -> list[Tensor]:
    known = {tensor.name for tensor in every}
    return [tensor for tensor in tensors if not is_optimizer_state(tensor.name, known)]


def require_folder_name(out: Location) -> None:
    """Refuses to make a folder whose name promises a file of some other format."""
    _, dot, ending = out.path.rstrip("/").rpartition(".")
    if dot and ending.lower() in _FILE_TYPES.split() and not os.path.isdir(str(out)):
        raise SettingError(
            f"{out} is named like a .{ending} file, and this would write a folder. The formats are "
            "a TensorFlow checkpoint folder and, with `tfckpt export`, a .safetensors file or a "
            "folder for transformers."
        )


def _index_of(shard: _File, work: Path) -> Index:
    index, converted = Index(1, {}), {job.conversion.target.key for job in shard.jobs}
    for tensor, offset in shard.tensors:
        if tensor.key in converted or (tensor.entry.slices and tensor.is_joinable):
            checksum = crc_of_file(work / shard.name, offset, offset + tensor.size)
            whole = tensor.entry._replace(size=tensor.size, crc=checksum, slices=())
            index.entries[tensor.key] = whole._replace(shard=0, offset=offset)
            continue
        index.entries[tensor.key] = tensor.entry
        for key, entry, _ in tensor.parts:
            index.entries[key] = entry._replace(shard=0, offset=offset)
            offset += entry.size
    return index
