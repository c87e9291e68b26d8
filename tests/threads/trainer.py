"""A job's real threads in virtual time. Only TensorFlow's session and its ops are pretended."""

import contextlib
from typing import NamedTuple

from tests.publish.rig.memory_store import ROOT, Wire
from tests.publish.rig.scheduler import EPOCH, ProcessClock
from tests.publish.rig.versions import prefix
from tests.publish.rig.world import connect
from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.formats.segments import SegmentId
from tfckpt_hooks.policy.retention import Retention, SaverRetention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.runtime.threads import ThreadPool, repeating
from tfckpt_hooks.runtime.waiting import wait_until
from tfckpt_hooks.stage.queue import StageQueue
from tfckpt_hooks.training.routes.base import Route
from tfckpt_hooks.training.routes.direct import DirectRoute
from tfckpt_hooks.training.sigterm import SigtermHandler
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver
from tfckpt_hooks.training.snapshot.snapshot import Measure

_RETRY = RetryPolicy()


class Segment(NamedTuple):
    number: int
    host: str
    host_name: str

    @property
    def id(self):
        return SegmentId(self.number)

    def __str__(self):
        return f"shard {self.number} on {self.host}"


class Session:
    def __init__(self):
        self.step = 0
        self.diverged = ()
        self.versions = {}  # By step: what its snapshot holds.


class Graph:
    """Each shard claims `shard_bytes`, which the routes go by, and holds a thousand."""

    copies, other_bytes, meta_graph = True, 1000, None

    def __init__(self, world, hosts, shard_bytes):
        self.shards = [Segment(number, f"host{number}", f"host{number}") for number in range(hosts)]
        self._world, self._shard_bytes = world, shard_bytes

    def take(self, session):
        shape = {"shard_count": len(self.shards), "shard_size": 1000}
        version = session.versions[session.step] = self._world.new_version(session.step, **shape)
        self.meta_graph = version.files[names.META]
        return [[Measure((), self._shard_bytes)] for _ in self.shards]

    def prepare(self, pending, snapshot):
        pass

    def find_nonfinite(self, snapshot, exempt):
        return frozenset(["w"] if snapshot.step in snapshot.session.diverged else [])


class Gather(Route):
    """Takes `seconds` for all that it is asked for."""

    def __init__(self, shards, clock, seconds):
        self.seconds = seconds
        self._shards, self._clock = shards, clock

    def fill(self, pending, snapshot):
        self.gather(pending, snapshot, self._shards)

    def gather(self, pending, snapshot, shards):
        def is_complete():
            return all(pending.has_segment(shard.id) for shard in shards)

        pending.reserve(1000 * len(shards))
        with snapshot.working_on(shards[0], "the stage"):
            wait_until(self._clock, is_complete, self.seconds, snapshot.check)
        for shard in shards:
            data, index = snapshot.session.versions[snapshot.step].segments[shard.id]
            pending.disk.write(pending.segment_path(shard.id), [data])
            pending.add_segment(shard.id, index)


class Host:
    """Its n-th write takes `seconds[n]`, or else 1 s. Those in `garbled` arrive damaged."""

    pieces = (None,)

    def __init__(self, world, number):
        self.seconds, self.garbled, self.began = {}, (), []
        self._world, self._number = world, number

    def size_of(self, piece):
        return 1000

    def write(self, snapshot, prefixes, connections, tried_enough):
        clock, count = self._world.clock, len(self.began)
        self.began.append(round(clock.now - EPOCH, 1))
        clock.sleep(self.seconds.get(count, 1))
        data, index = snapshot.session.versions[snapshot.step].segments[SegmentId(self._number)]
        name = prefixes[0][len(ROOT) :]
        stored = data[::-1] if count in self.garbled else data
        self._world.bucket.put(f"{name}.{names.data_suffix(0, 1)}", stored)
        self._world.bucket.put(f"{name}.{names.INDEX}", serialize_index(index))

    def join_indexes(self, snapshot, pieces):
        return pieces[0]


class Trainer:
    """One process. Every request and disk change of its passes through `gate`."""

    def __init__(
        self,
        world,
        route="gather",
        staging_seconds=2,
        hosts=2,
        shard_bytes=1000,
        retry=_RETRY,
        grace=25,
        threads=16,
        keep=0,
        gate=lambda operation: operation.apply(),
        max_bytes=None,
        when_full="wait",
    ):
        self.world, self.gate, self.exited_at = world, gate, None
        clock = self.clock = ProcessClock(world.clock)
        stage = world.host.stage
        stage.disk.gate = passing = lambda operation: self.gate(operation)
        connection = self.connection = connect(
            world, Wire(world.bucket, passing), clock, retry, threads
        )
        graph = Graph(world, hosts, shard_bytes)
        queue = self.queue = StageQueue(stage, connection, max_bytes, when_full)
        parts = BackgroundPublisher(connection, stage, queue, ThreadPool(clock, 4, "delete"), 0)
        parts.publisher.retention = SaverRetention(keep, rules=Retention())
        self.background, self.health, self.sender = parts, parts.health, parts.sender
        self.publisher = parts.publisher
        self.hosts = [Host(world, number) for number in range(hosts)]
        chosen = self.gather = Gather(graph.shards, clock, staging_seconds)
        if route == "direct":
            chosen = DirectRoute(
                graph.shards, self.hosts, chosen, connection, parts.reader, self.health
            )
        self.progress = JobProgress("job", self.background, connection.events)
        self.saver = SnapshotSaver(graph, chosen, self.background, connection, self.progress)
        self.sigterm = SigtermHandler(grace, clock, self._report_losses, self._exit)
        self._closing = contextlib.ExitStack()
        self._closing.callback(self.background.close)
        self._closing.callback(connection.close)
        self._closing.enter_context(
            repeating(clock, "stalls", 0.5, self.saver.supervise, self.health.fail)
        )

    @property
    def now(self):
        return round(self.world.clock.now - EPOCH, 1)

    def open_session(self):
        if not self.publisher.run_id:
            self.background.look(names.DEFAULT_BASENAME)
        self.session, recovery = Session(), self.background.recover(names.DEFAULT_BASENAME)
        self.saver.start_session(recovery.step, list)
        return recovery.step

    def close_session(self, idle_limit=25):
        self.saver.session_ending(idle_limit)
        self.saver.session_ended()

    def run_until(self, time):
        self.world.clock.sleep(EPOCH + time - self.world.clock.now)

    def save(self, step):
        self.session.step = self.progress.current_step = step
        self.saver.save(self.session, prefix(step), step)

    def wait(self):
        self.saver.wait_until_staged()
        self.background.drain()

    def receive_sigterm(self):
        self.world.clock.spawn(self.sigterm.count_down)
        self.world.clock.sleep(0)

    def save_and_exit(self, step):
        """As the hook and the job do at the step boundary after SIGTERM. Returns the status."""
        with contextlib.suppress(CheckpointError):
            self.save(step)
            self.close_session()
            self.background.drain()
        self.close()
        try:
            self.sigterm.conclude()
        except SystemExit as exit:
            self._exit(exit.code)
            return exit.code

    def close(self):
        self._closing.close()

    def told(self, *kinds):
        """As (time, kind, step)."""
        events = (event for event in self.world.events if event.kind in kinds)
        return [(round(event.time - EPOCH, 1), event.kind, event.step) for event in events]

    def _report_losses(self):
        self.saver.give_up("the process is exiting")

    def _exit(self, status):
        self.exited_at = self.exited_at or self.now
