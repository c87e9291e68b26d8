"""One seed: jobs with all their threads, one after another, through random faults."""

import collections
import contextlib
import logging
import random

from tests.publish.rig.network import Network
from tests.publish.rig.oracle import Broken, require
from tests.publish.rig.scheduler import EPOCH, Killed, Scheduler
from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import World
from tests.threads.trainer import Trainer
from tfckpt_hooks.formats.state import UnscheduledSave

_GRACE = 25


def simulate(seed, trace=None):
    """Returns how often each thing happened. Raises Broken if a promise is."""
    logging.disable(logging.CRITICAL)
    try:
        with scratch_folder() as folder, contextlib.closing(Scheduler(poll=2)) as clock:
            return _Simulation(World(folder, clock), random.Random(seed), trace).run()
    finally:
        logging.disable(logging.NOTSET)


class _Simulation:
    def __init__(self, world, rng, trace):
        self.world, self.rng, self._trace = world, rng, trace
        self.counts = collections.Counter()
        self.network = Network(world.clock, rng, self.note)
        self._broken = []  # A thread's future would keep it from the test.
        self._safe_step = 0

    def run(self):
        for _ in range(self.rng.randint(2, 4)):
            self._run_job(self.rng.choice(["ends", "SIGTERMs", "kills", "power cuts"]))
        self.network.calm = True
        self._run_job("ends")
        require(not self.world.host.stage.step_folders(), "the stage is not empty")
        told = [(event.kind, event.step) for event in self.world.events]
        kept = {step for step, _ in self.world.oracle.ever_committed}
        for step in (step for kind, step in told if kind == "staged"):
            require(step in kept or ("dropped", step) in told, f"{step} was staged, and is gone")
        return self.counts + collections.Counter(event.kind for event in self.world.events)

    def note(self, what, *details):
        self.counts[what] += 1
        if self._trace:
            self._trace(f"{self.world.clock.now - EPOCH:10.3f} {what}: {details and details[-1]}")

    def _run_job(self, fate):
        world, rng, first_event = self.world, self.rng, len(self.world.events)
        job = Trainer(
            world,
            route=rng.choice(["gather", "direct"]),
            staging_seconds=rng.choice([1, 5, 40]),
            keep=rng.choice([0, 2]),
            max_bytes=rng.choice([None, None, 9000]),
            when_full=rng.choice(["wait", "drop_oldest"]),
        )
        job.sync_seconds = 0 if self.network.calm else rng.choice([0, 0, 0.5, 8])
        job.is_dead, job.gate = False, lambda operation: self._pass(job, operation)
        for host in job.hosts:
            host.seconds = {n: rng.choice([0.1, 1, 1, 20, 200]) for n in range(9)}
            host.garbled = rng.sample(range(20), 2)
        try:
            step = self._train(job, first_event)
            self.note(fate)
            self._end(job, fate, step + 1)
        finally:
            job.is_dead = True
            job.clock.cancel()
            world.clock.sleep(job.sync_seconds)  # Its threads die in this time.
            world.host.stage.unlock()
            if self._broken:
                raise self._broken[0]
        if fate == "power cuts":
            luck = rng.choice([0, 0.5])
            world.host.disk.cut_power(lambda: rng.random() < luck)
        self._note_safe_steps(first_event)
        told = collections.Counter(event.kind for event in world.events[first_event:])
        accounted = told["snapshot"] <= told["staged"] + told["lost"]
        require(fate in ("kills", "power cuts") or accounted, "a snapshot vanished in silence")

    def _train(self, job, first_event):
        rng, clock, step = self.rng, self.world.clock, self._resume(job)
        for _ in range(rng.randint(1, 5)):
            if rng.random() < 0.25:
                self.note("bad weather")
                weather = rng.choice(["storm_until", "outage_until"])
                setattr(self.network, weather, clock.now + rng.uniform(5, 200))
            step += 10
            job.saver.unscheduled = UnscheduledSave(0, timed=True) if rng.random() < 0.3 else None
            job.save(step)
            clock.sleep(rng.choice([0, 3, 30]))
            if rng.random() < 0.15:
                self.note("rebuilt sessions")
                job.close_session(rng.choice([2, _GRACE]))
                self._note_safe_steps(first_event)
                step = self._resume(job)
        return step

    def _resume(self, job):
        step = job.open_session() or 0
        require(step >= self._safe_step, f"it resumes at {step}, behind {self._safe_step}")
        return step

    def _end(self, job, fate, step):
        if fate == "ends":
            job.save(step)
            job.wait()
            require(self.world.oracle.latest() == step, "its last step is not committed")
            job.close()
        elif fate == "SIGTERMs":
            began = job.now
            job.receive_sigterm()
            job.save_and_exit(step)
            require(job.exited_at <= began + _GRACE + 3.1, "it outlived its grace")
        else:
            self.world.clock.sleep(self.rng.uniform(0, self.rng.choice([5, 40])))

    def _note_safe_steps(self, first_event):
        """Only drop_oldest may give up the newest staged step."""
        staged = set()
        for event in self.world.events[first_event:]:
            if event.kind in ("staged", "dropped"):
                (staged.add if event.kind == "staged" else staged.discard)(event.step)
        self._safe_step = max(staged, default=self._safe_step)

    def _pass(self, job, operation):
        if operation.kind == "disk-sync" and job.sync_seconds and not job.is_dead:
            self.world.clock.sleep(job.sync_seconds)
        if job.is_dead:
            raise Killed
        try:
            return operation.apply() if operation.on_disk else self.network.send(job, operation)
        except Broken as error:
            self._broken.append(error)
            raise
