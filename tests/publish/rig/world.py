"""A run, the hosts that train it, and the jobs that drive the real Publisher as the writer does."""

from __future__ import annotations

import contextlib
import itertools
import random

from tests.publish.rig.memory_store import ROOT, MemoryStore, Wire
from tests.publish.rig.oracle import Oracle, require
from tests.publish.rig.scheduler import JobClock, Killed, VirtualClock
from tests.publish.rig.versions import make_version, prefix
from tests.publish.rig.volatile_disk import VolatileDisk
from tfckpt_hooks.errors import PreconditionFailed
from tfckpt_hooks.events import CheckpointEvent, EventLog
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.records import serialize_owner
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retention import Retention, SaverRetention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.storage.pacing import Pacer
from tfckpt_hooks.storage.store import ABSENT, Body
from tfckpt_hooks.transfer.upload import Superseded

_RETRY = RetryPolicy()
_WORKER_ATTEMPTS = 3


class Host:
    def __init__(self, folder, now):
        self.name = folder.name
        self.disk = VolatileDisk(folder, now)
        self.stage = Stage(folder / "stage", self.disk)
        self.staged = []  # Each (version, StagedStep) that a job here was told is safe.

    def aside(self):
        return sorted(path.name for path in self.stage.folder.glob("aside/*"))


class World:
    def __init__(self, folder, clock=None):
        self.clock = clock or VirtualClock()
        self.bucket = MemoryStore(self.clock.time)
        self.oracle = Oracle(self.bucket, self.clock.time)
        self.events = []
        self.numbers = itertools.count(1)
        self._folder = folder
        self.host = self.new_host()

    def new_host(self):
        return Host(self._folder / f"host{next(self.numbers)}", self.clock.time)

    def new_version(self, step, **shape):
        version = make_version(step, len(self.oracle.versions[step]), **shape)
        self.oracle.versions[step].append(version)
        return version

    def start(self, **options):
        job = Job(self, **options)
        job.open()
        return job

    def train(self, *steps, **options):
        job = self.start(**options)
        for step in steps:
            job.save(step)
        return job

    def told(self, kind):
        return [event.step for event in self.events if event.kind == kind]

    def uncommitted(self, host=None):
        staged = (host or self.host).staged
        return [(v, s) for v, s in staged if (v.step, v.label) not in self.oracle.ever_committed]

    # What others do to a run.

    def write_as_stock(self, *steps):
        for version in map(self.new_version, steps):
            for suffix, data in version.files.items():
                self.bucket.put(f"{version.prefix}.{suffix}", data)
            self.oracle.note_commit(version)

    def damage(self, step, suffix="data-00000-of-00002", how="flip"):
        name = f"{prefix(step)}.{suffix}"
        self.oracle.note_damage(step, suffix)
        data = self.bucket.remove(name)
        if how != "delete":
            self.bucket.put(name, data[:-1] if how == "cut" else bytes([data[0] ^ 1]) + data[1:])

    def delete_step(self, step):
        for suffix in self.oracle.files(step):
            self.damage(step, suffix, "delete")

    def spoil_state(self, data):
        """None deletes it."""
        self.oracle.ledger_was_lost = True
        self.bucket.put(names.STATE, data or b"")
        if data is None:
            self.bucket.remove(names.STATE)

    def roll_back_by_hand(self, step):
        rest = self.bucket.data[names.STATE].partition(b"\n")[2]
        self.bucket.put(names.STATE, f'model_checkpoint_path: "{prefix(step)}"\n'.encode() + rest)
        self.oracle.rolled_back.update(later for later in self.oracle.steps() if later > step)

    def wipe(self, but=()):
        for name in self.bucket.names():
            if not name.startswith(but):
                self.bucket.remove(name)
        self.oracle.committed.clear()


def connect(world, store, clock, retry=_RETRY, threads=0):
    """Without `threads`, requests go one at a time."""
    pool, rng = ThreadPool(clock, threads, "request"), random.Random(next(world.numbers))
    pacer, events = Pacer(RateLimit(), clock), EventLog(clock)
    events.subscribe(CheckpointEvent, world.events.append)
    return Connection(parse_location(ROOT), store, pacer, retry, clock, rng, pool, events)


class Job:
    """One process. Every request and disk change of its passes through `gate`."""

    def __init__(
        self, world, host=None, keep=0, grace=0, gate=None, retry=_RETRY, wrap=lambda store: store
    ):
        self.world = world
        self.host = host or world.host
        self.gate = gate or (lambda operation: operation.apply())
        self.clock = clock = JobClock(world.clock)
        self.resume = None
        self.host.disk.gate = self._pass
        self.connection = connection = connect(
            world, wrap(Wire(world.bucket, self._pass)), clock, retry
        )
        self.backlog = StageQueue(self.host.stage, connection)
        parts = BackgroundPublisher(
            connection, self.host.stage, self.backlog, connection.pool, grace, 0
        )
        self.publisher, self.uploader, self.commits = parts.publisher, parts.uploader, parts.commits
        self.recoverer = parts.recoverer
        self.publisher.retention = SaverRetention(keep, rules=Retention())
        self._stock_skip, self.publisher.skip = self.publisher.skip, self._skip

    @property
    def queue(self):
        return self.backlog.steps

    def open(self, defer=False):
        self.recoverer.look(names.DEFAULT_BASENAME, with_stage=True)
        self.host.stage.create()
        self.recover(defer)

    def recover(self, defer=False):
        """With `defer`, all staged steps but the newest are left in the queue."""
        safe = self.world.oracle.safe_steps()
        self.resume = self.recoverer.recover(
            names.DEFAULT_BASENAME, self.backlog.add if defer else None
        )
        still_safe = set(safe) & set(self.world.oracle.safe_steps())
        reached = -1 if self.resume.step is None else self.resume.step
        require(reached >= max(still_safe, default=-1), f"resumed at {reached}, behind {safe}")

    def stage(self, step, remote=(), early=False, part_size=128, companions=None, **shape):
        """Workers write the shards in `remote`. With `early`, uploads begin before the seal."""
        rng, now = self.connection.rng, self.clock.time()
        version = self.world.new_version(step, **shape)
        save = self.host.stage.new_save(version.prefix, step, new_id(rng), now, part_size)

        def on_file(save, file):
            if early:
                # An upload thread would keep this for the commit, which then looks again.
                with contextlib.suppress(PreconditionFailed, Superseded):
                    self.uploader.start(save, file)

        try:
            pending = PendingCheckpoint(
                save,
                list(version.segments),
                self.host.disk,
                lambda size: None,
                on_file,
                self.connection.pool,
            )
            for name, data in (companions or {}).items():
                pending.add_companion(name, [data])
            for number, (id, (data, index)) in enumerate(version.segments.items()):
                if number in remote:
                    pending.add_remote_segment(id, index, self._write_as_worker(save, id, data))
                else:
                    pending.disk.write(pending.segment_path(id), [data])
                    pending.add_segment(id, index)
            staged = pending.complete(self.publisher.run_id, version.files[names.META])
            self.connection.pool.results([pending.begin_sealing(staged)])
            staged = staged._replace(save=save)  # As a restart would find it.
        except Exception:
            self.uploader.forget(save)
            with contextlib.suppress(OSError):
                self.host.stage.discard(save.folder)
            raise
        self.host.staged.append((version, staged))
        self.backlog.add(staged)
        return staged

    def commit_next(self, clean=True):
        self.commits.commit_next()
        if clean:
            self.clean()

    def clean(self):
        self.publisher.collect_parts()
        self.publisher.cleaner.retire()

    def save(self, step, **options):
        self.stage(step, **options)
        while self.queue:
            self.commit_next()

    @property
    def replaced(self):
        owner = self.publisher.writer.ownership.owner
        return self.world.bucket.data.get(names.OWNER) != serialize_owner(owner)

    def _skip(self, staged):
        steps = {*self.world.oracle.listed(), *(other.save.step for other in self.queue)}
        newer = sum(step > staged.save.step for step in steps)
        excused = self.world.oracle.ledger_was_lost or self.replaced
        require(
            excused or 0 < self.publisher.retention.max_to_keep <= newer, "retention would keep it"
        )
        self.host.staged[:] = [
            pair for pair in self.host.staged if pair[1].save.id != staged.save.id
        ]
        self._stock_skip(staged)

    def _write_as_worker(self, save, id, data):
        """As on the direct route, a shard that is gone when checked gets a new folder."""

        def attempt(count):
            name = f"{save.parts}{id.remote_stem}try{count}/bundle.data-00000-of-00001"
            return self.connection.store.write(name, Body.of_bytes(data), ABSENT)

        for count in range(_WORKER_ATTEMPTS - 1):
            with contextlib.suppress(PreconditionFailed):
                return attempt(count)
        return attempt(_WORKER_ATTEMPTS - 1)

    def _pass(self, operation):
        return self.gate(operation)


class Trap:
    """A gate that notes what passes, and springs at the first operation that `matches`.

    By default it kills the job before that operation; otherwise `action` stands in for it.
    """

    def __init__(self, matches=lambda operation: False, action=None):
        self.seen = []
        self.sprung = None
        self.dead = False
        self._matches = matches
        self._action = action or self.kill

    def __call__(self, operation):
        if self.dead:
            raise Killed
        if self.sprung is None and self._matches(operation):
            self.sprung = operation
            return self._action(operation)
        self.seen.append(operation)
        return operation.apply()

    def kill(self, operation):
        self.dead = True
        raise Killed


def at(kind, ending=""):
    return lambda operation: operation.kind == kind and operation.name.endswith(ending)
