"""Runs and stages for the command to work on, in a folder or in the emulator's bucket."""

from __future__ import annotations

import random
from pathlib import Path

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.crc import crc32c
from tfckpt_hooks.formats.index import merge_indexes, serialize_index
from tfckpt_hooks.formats.manifest import Parent, SaveAttempt
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.formats.state import parse_state
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.stage.stage import Stage, stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import parse_location

DT_UINT8 = 4
RUN_ID = "0123456789abcdef"
OWNER = b'{"format": 1, "run_id": "%s", "writer": "dead", "host": "h", "pid": 1}' % RUN_ID.encode()


def make_shard(step, shard, size=64, seed=0):
    pieces = []
    writer = ShardWriter(pieces.append)
    data = random.Random(f"{step}/{shard}/{seed}").getrandbits(8 * size).to_bytes(size, "big")
    writer.add_numbers(TensorSpec(f"layer_{shard}/kernel", DT_UINT8, (size,)), [data])
    return b"".join(pieces), writer.index


def shard_name(step, shard=0):
    return f"model.ckpt-{step}.{names.data_suffix(shard, 2)}"


class Place:
    """A model_dir. Subclasses give `url`, `names`, `read`, `write` and `delete`."""

    def __str__(self):
        return self.url

    def contents(self):
        return {name: self.read(name) for name in self.names()}

    def add_steps(self, *steps, basename="model.ckpt", size=64, seed=0):
        for step in steps:
            shards = [make_shard(step, shard, size, seed) for shard in range(2)]
            for number, (data, _) in enumerate(shards):
                self.write(f"{basename}-{step}.{names.data_suffix(number, 2)}", data)
            index = merge_indexes([index for _, index in shards])
            self.write(f"{basename}-{step}.index", serialize_index(index))

    def set_state(self, latest, *listed):
        lines = [f'model_checkpoint_path: "{latest}"\n']
        lines += [f'all_model_checkpoint_paths: "{path}"\n' for path in listed]
        self.write("checkpoint", "".join(lines).encode())

    def add_run(self, *steps, basename="model.ckpt", **options):
        self.add_steps(*steps, basename=basename, **options)
        prefixes = [f"{basename}-{step}" for step in steps]
        self.set_state(prefixes[-1], *prefixes)
        return self

    def flip(self, name):
        data = self.read(name)
        self.write(name, bytes([data[0] ^ 1]) + data[1:])

    def state(self):
        return parse_state(self.read("checkpoint"))

    def steps(self):
        return sorted({name.step for name in map(names.parse_file_name, self.names()) if name})


class Folder(Place):
    def __init__(self, path):
        self.path, self.url = Path(path), str(path)

    def names(self):
        files = (path for path in self.path.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.path)) for path in files)

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def delete(self, name):
        (self.path / name).unlink()


class Bucket(Place):
    def __init__(self, emulator, prefix):
        self.emulator, self.prefix, self.url = emulator, prefix, f"gs://bucket/{prefix}"

    def names(self):
        return [name[len(self.prefix) + 1 :] for name in self.emulator.names(f"{self.url}/")]

    def read(self, name):
        return self.emulator.read(f"{self.url}/{name}")

    def write(self, name, data):
        self.emulator.write(f"{self.url}/{name}", data)

    def delete(self, name):
        self.emulator.delete(f"{self.url}/{name}")


def leave_stage(staging_dir, place, *steps):
    """What a job leaves when it dies with `steps` staged, after the newest step in `place`."""
    place.write(names.OWNER, OWNER)
    stage = Stage(stage_folder(staging_dir, parse_location(place.url)), Disk())
    stage.create()
    stage.lock_file.touch()
    newest = max(place.steps(), default=None)
    stage.set_parent(Parent(RUN_ID, newest, _index_crc(place, newest)))
    for step in steps:
        save = SaveAttempt(f"model.ckpt-{step}", step, "ab", 1e9, 2**20, stage.steps / f"{step}-ab")
        pending = PendingCheckpoint(
            save,
            [SegmentId(0), SegmentId(1)],
            stage.disk,
            lambda size: None,
            lambda save, file: None,
            ThreadPool(Clock(), 0, ""),
        )
        for shard in range(2):
            data, index = make_shard(step, shard)
            pending.segment_path(SegmentId(shard)).write_bytes(data)
            pending.add_segment(SegmentId(shard), index)
        pending.begin_sealing(pending.complete(RUN_ID, b"graph"))
    return stage


def _index_crc(place, step):
    return None if step is None else crc32c(place.read(f"model.ckpt-{step}.index"))
