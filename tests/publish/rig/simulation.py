"""One seed: a run's whole life under random faults, and then a calm in which it must finish."""

from __future__ import annotations

import collections
import errno
import logging
import random

from tests.publish.rig.memory_store import Garbling
from tests.publish.rig.network import LONGEST_DELAY, Network
from tests.publish.rig.oracle import require
from tests.publish.rig.scheduler import EPOCH, JobClock, Killed, Scheduler
from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import Job, World
from tfckpt_hooks.errors import CheckpointError, RetriesExhausted, WriterConflictError
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.storage.pacing import PacedStore, Pacer

_RETRY = RetryPolicy(max_delay=900)
_RATE = RateLimit(max_concurrency=1000)


def simulate(seed, trace=None):
    """Returns how often each thing happened. Raises Broken if a promise is."""
    clock = Scheduler()
    logging.disable(logging.CRITICAL)
    with scratch_folder() as folder:
        try:
            return _Simulation(World(folder, clock), random.Random(seed), trace).run()
        finally:
            clock.close()
            logging.disable(logging.NOTSET)


class _Process:
    """A job with threads that train, commit and clean up, which dies after `life` operations."""

    def __init__(self, simulation, host, life):
        self.simulation, self.host, self.life = simulation, host, life
        self.world, self.rng = simulation.world, simulation.rng
        self.name = f"{host.name}/job{next(self.world.numbers)}"
        self.dead = self.finished = self._saving = self._cleaning = False
        self._strangers = simulation.changes_by_others(host)
        keep = self.rng.choice([0, 1, 2, 3])
        self._garbled = self.rng.choice([0, 0, 0.1])
        self.job = Job(self.world, host, keep, simulation.grace, self._gate, _RETRY, self._wrap)
        skew = self.rng.choice([0, -3600, 3600])
        self.job.clock.time = lambda: self.world.clock.now + skew
        self.world.clock.spawn(lambda: self._guard(self._train))

    def _wrap(self, store):
        store, clock = Garbling(store, self._garbles), JobClock(self.world.clock)
        paced = self.rng.random() < 0.5
        return PacedStore(store, Pacer(_RATE, clock), clock, 1.0) if paced else store

    def _garbles(self, name):
        hit = not self.simulation.network.calm and self.rng.random() < self._garbled
        if hit:
            self.simulation.note("garbled uploads", self, name)
        return hit

    def _train(self):
        job, clock, rng = self.job, self.world.clock, self.rng
        job.open(defer=rng.random() < 0.7)
        self.simulation.judge_recovery(self.host, job.queue)
        while True:
            step = job.resume.step or 0
            for _ in range(rng.choice([1, 2, 3, 5])):
                step += rng.choice([10, 10, 10, 20])
                staged = job.stage(
                    step, early=not job.queue and rng.random() < 0.3, **self._shape()
                )
                self.simulation.strangers[staged.save.id] = self._strangers
                self.simulation.note("steps staged", self, step)
                if rng.random() < 0.1:
                    self.simulation.note("SIGTERMs", self)
                    job.clock.hurried = True
                if not self._saving:
                    self._saving = True
                    clock.spawn(lambda: self._guard(self._commit))
                clock.sleep(rng.choice([0, 1, 20]))
                self._check_alive()
            pause = 1
            while self._saving or self._cleaning:
                clock.sleep(pause)
                pause = min(2 * pause, 600)
                self._check_alive()
            if rng.random() < 0.8:
                break
            self.simulation.note("rebuilt sessions", self)
            job.recover()
        self.finished = self.dead = True

    def _commit(self):
        while self.job.queue:
            committed, told = self.job.publisher.committed_step or 0, len(self.world.events)
            self.job.commit_next(clean=False)
            for event in self.world.events[told:]:
                if event.kind == "dropped":
                    self.simulation.note("steps that retention spared the upload", self)
                elif event.kind == "committed" and event.step < committed:
                    self.simulation.note("steps committed behind a newer one", self)
            if not self._cleaning:
                self._cleaning = True
                self.world.clock.spawn(lambda: self._guard(self._clean))
        self._saving = False

    def _clean(self):
        self.job.clean()
        self._cleaning = False

    def _shape(self):
        if self.rng.random() < 0.02:
            return {"shard_count": 1, "shard_size": 35 * 256, "part_size": 256}
        remote = self.rng.choice([(), (), (0,), (0, 1)])
        count, joined = self.rng.choice([(1, False), (2, False), (2, True)])
        return {"shard_count": count, "joined": joined, "remote": remote, "part_size": 256}

    def _guard(self, work):
        """Every way in which a job stops needs a cause."""
        try:
            work()
        except Killed:
            return
        except (CheckpointError, OSError) as error:
            if not self.dead:
                self.simulation.note(self._explain(error), self, type(error).__name__)
            self.dead = True

    def _explain(self, error):
        oracle = self.world.oracle
        if isinstance(error, WriterConflictError) and self.job.replaced:
            return "jobs replaced"
        if isinstance(error.__cause__ or error, RetriesExhausted):
            return "jobs past their deadline"
        if isinstance(error, OSError) and error.strerror == "injected":
            return "jobs stopped by their disk"
        if "no whole checkpoint" in str(error) and not oracle.safe_steps():
            self.simulation.ruined = True
            return "runs with no whole checkpoint"
        if "and no state file" in str(error) and names.OWNER not in self.world.bucket.data:
            self.simulation.ruined = True
            return "runs that nothing shows to be ours"
        raise error

    def _check_alive(self):
        if self.dead:
            raise Killed

    def _gate(self, operation):
        self._check_alive()
        simulation, network = self.simulation, self.simulation.network
        self.life -= 1
        if self.life <= 0 and not network.calm:
            if operation.if_generation is not None:
                network.delay(self, operation)
            simulation.kill(self)
            raise Killed
        if operation.on_disk:
            if not network.calm and self.rng.random() < simulation.disk_errors:
                raise OSError(self.rng.choice([errno.EIO, errno.ENOSPC]), "injected")
            return operation.apply()
        network.let_late_requests_in()
        try:
            return network.send(self, operation)
        finally:
            self._check_alive()

    def __str__(self):
        return self.name


class _Simulation:
    def __init__(self, world, rng, trace):
        self.world, self.rng, self._trace = world, rng, trace
        self.counts = collections.Counter()
        self.network = Network(world.clock, rng, self.note)
        self.grace = world.oracle.grace = rng.choice([0, 0, 30])
        self.disk_errors = rng.choice([0, 0, 0.01])
        self.ruined = False
        self.strangers = {}  # By save: `changes_by_others` when its job began.
        self._hosts = [world.host] + [world.new_host() for _ in range(rng.choice([0, 1]))]
        self._processes = {}
        self._spoiled = set()
        self._harms = rng.choice([0, 0.3, 0.6])
        world.bucket.page_size = rng.choice([3, 1000, 1000])

    def run(self):
        clock, rng = self.world.clock, self.rng
        for _ in range(rng.randint(3, 8)):
            process = self._start(rng.choice(self._hosts), rng.randint(1, rng.choice([40, 200])))
            clock.call_later(rng.uniform(0, 20), self._change_weather)
            if rng.random() < self._harms:
                clock.call_later(rng.uniform(0, 30), self._harm)
            if len(self._hosts) > 1 and rng.random() < 0.6:
                clock.sleep(rng.uniform(0, 25))
            else:
                self._wait_for(process)
                if rng.random() < self._harms:
                    self._harm()
        clock.sleep(30)
        self._finish()
        self.counts["steps committed"] = len(self.world.oracle.ever_committed)
        return self.counts

    def note(self, what, *details):
        self.counts[what] += 1
        if self._trace:
            time = self.world.clock.now - EPOCH
            self._trace(f"{time:10.3f} {what}: {' '.join(map(str, details))}")

    def changes_by_others(self, host):
        return sum(not sender or sender.host is not host for sender in self.network.changes)

    def judge_recovery(self, host, queue):
        """What was staged is committed, unless somebody else changed the run. Then it is kept."""
        queued = {staged.save.id for staged in queue}
        for version, staged in self.world.uncommitted(host):
            save = staged.save
            if save.id in queued:
                continue
            alone = self.strangers[save.id] == self.changes_by_others(host)
            # A shard that a worker wrote has no copy in the stage to mend it from.
            harmed = self.world.oracle.harmed_files
            beyond_repair = any(
                (version.step, version.label, f.suffix.partition(".")[0]) in harmed
                for f in staged.files
                if f.remote
            )
            require(beyond_repair or not alone, f"{version} was staged, and is not committed")
            require(save.folder.name in host.aside(), f"{version} was staged, and is gone")
            self.note("staged steps set aside", version)
        host.staged[:] = [pair for pair in host.staged if pair[1].save.id in queued]

    def kill(self, process):
        process.dead = True
        host, fate = process.host, self.rng.random()
        if fate < 0.15:
            self.note("lost hosts", process)
            self._hosts[self._hosts.index(host)] = self.world.new_host()
        elif fate < 0.5:
            self.note("power cuts", process)
            luck = self.rng.choice([0, 0.5])
            host.disk.cut_power(lambda: self.rng.random() < luck)
        else:
            self.note("kills", process)

    def _start(self, host, life):
        if host in self._processes and not self._processes[host].dead:
            self.note("kills", self._processes[host])
            self._processes[host].dead = True  # The stage's lock allows one job a host.
        if not all(process.dead for process in self._processes.values()):
            self.note("second writers")
        process = self._processes[host] = _Process(self, host, life)
        self.note("jobs", process)
        return process

    def _wait_for(self, process):
        clock = self.world.clock
        pause, limit = 1, clock.now + 48 * 3600
        while not process.dead:
            require(clock.now < limit, f"{process} hangs")
            clock.sleep(pause)
            pause *= 1.5

    def _change_weather(self):
        now, dice = self.world.clock.now, self.rng.random()
        if dice < 0.15:
            self.note("storms")
            self.network.storm_until = now + self.rng.uniform(5, 600)
        elif dice < 0.22:
            self.note("outages")
            self.network.outage_until = now + self.rng.uniform(0.1, 8) * 3600

    def _harm(self):
        world, oracle, rng = self.world, self.world.oracle, self.rng
        whole = [step for step in oracle.steps() if oracle.whole(step)]
        listed = [step for step in oracle.listed() if step in oracle.safe_steps()]
        dice = rng.random()
        if rng.random() < 0.25 and all(p.dead for p in self._processes.values()):
            self._spoil_a_record(rng.choice(self._hosts))
        elif dice < 0.45 and len(listed) > 1:
            step = rng.choice(whole[-2:])
            suffix = rng.choice(sorted(oracle.files(step).keys() - {names.META}))
            self.note("damaged files", step, suffix)
            world.damage(step, suffix, rng.choice(["flip", "cut", "delete"]))
        elif 0.45 <= dice < 0.8 and listed:
            # No precondition can stop a late create of a name that somebody has emptied.
            delete = rng.random() < 0.4 and not self.network.is_creating(names.STATE)
            self.note("spoiled state files", "deleted" if delete else "garbled")
            world.spoil_state(None if delete else b'model_checkpoint_path: "mod')
        elif dice >= 0.8 and len(listed) > 1 and all(p.dead for p in self._processes.values()):
            step = rng.choice(listed[:-1])
            self.note("rollbacks", step)
            world.roll_back_by_hand(step)
            self.network.changes.append(None)

    def _spoil_a_record(self, host):
        """One for each host, so that the others are there to tell what it said."""
        if host in self._spoiled or not host.stage.parent():
            return
        self._spoiled.add(host)
        files = [
            host.stage.folder / "parent.json",
            *sorted(host.stage.steps.glob("*/manifest.json")),
        ]
        bucket, file = self.world.bucket, self.rng.choice(files)
        if self.rng.random() < 0.3:
            if {names.OWNER, names.STATE} <= bucket.data.keys() and not self.network.is_creating(
                names.OWNER
            ):
                self.note("spoiled records", names.OWNER)
                bucket.remove(names.OWNER)
        elif len(files) > 1:
            self.note("spoiled records", host.name, file.name)
            host.disk.gate = lambda operation: operation.apply()
            host.disk.replace_durably(file, b"")

    def _finish(self):
        world, oracle = self.world, self.world.oracle
        self.network.calm = True
        self.note("calms")
        for process in self._processes.values():
            self._wait_for(process)
        process = self._start(self.rng.choice(self._hosts), 0)
        self._wait_for(process)
        if self.ruined and not process.finished:
            return
        require(process.finished, "a job failed after the faults had stopped")
        require(not world.uncommitted(process.host), "its last steps are not committed")

        world.clock.sleep(LONGEST_DELAY)
        job = world.start(host=process.host)
        job.publisher.cleaner.retire()
        require(job.resume.step == oracle.latest() == oracle.steps()[-1], "it resumes elsewhere")
        require(not world.bucket.names(names.PARTS), "parts were left behind")
        require(not process.host.stage.step_folders(), "the stage is not empty")
        if not oracle.ledger_was_lost:
            strays = set(oracle.steps()) - set(oracle.listed()) - oracle.damaged
            require(not strays, f"files of {strays} were left behind")
