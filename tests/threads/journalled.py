"""Pretended training in virtual time, with the real journal, and a count of its own."""

import collections
import os
import random
import socket

from tests.publish.rig.memory_store import ROOT, MemoryStore, Wire
from tests.publish.rig.scheduler import ProcessClock
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.events import EventLog, JobEnded, StepEnded
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.records import Heartbeat
from tfckpt_hooks.operations.report import report
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.publish.journal import JournalWriter
from tfckpt_hooks.publish.progress import JobProgress
from tfckpt_hooks.runtime.own_process import Process
from tfckpt_hooks.runtime.threads import ThreadPool, in_background
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.storage.pacing import Pacer

IMPORTS, BUILDING, RESTORE, COMPILING, PAUSE = 8, 12, 5, 15, 0.5


class Launched(Process):
    def startup_seconds(self):
        return IMPORTS


class PretendedRun:
    """A step takes a tenth of a second. `truth` has the seconds of all but the steps."""

    def __init__(self, clock, loop=40, save_every=600):
        self.clock, self.bucket = clock, MemoryStore(clock.time)
        self.truth = collections.Counter()
        self.step = self.committed = self.trained = self.jobs = 0
        self._loop, self._save_every = loop, save_every
        self.down_until, self._left_here, self._error = 0, None, 0

    def connect(self):
        def gate(operation):
            if self.clock.time() < self.down_until:
                raise TransientError("the bucket is down", 503)
            return operation.apply()

        clock = ProcessClock(self.clock)
        clock.time = lambda error=self._error: self.clock.time() + error
        store, pacer = Wire(self.bucket, gate), Pacer(RateLimit(), clock)
        pool, rng = ThreadPool(clock, 0, "request"), random.Random(self.jobs)
        location, events = parse_location(ROOT), EventLog(clock)
        return Connection(location, store, pacer, RetryPolicy(), clock, rng, pool, events)

    def report(self):
        return report(self.connect())

    def spend(self, kind, seconds):
        self.truth[kind] += seconds
        self.clock.sleep(seconds)

    def launch(self):
        self.jobs += 1
        self.spend("startup", IMPORTS)
        job = self.job = self.connect()
        self.progress = progress = JobProgress(f"job{self.jobs}", None, job.events)
        self.journal = JournalWriter(job, progress, Launched())
        self.spend("startup", BUILDING)
        self.bucket.put(names.OWNER, b"")
        self.journal.start(self.committed, lambda: self._left_here)

        def read():
            job.single_attempts.stat(names.OWNER)

        in_background(job.clock, "outage", lambda: job.health.watch_reads(read))
        with progress.doing("restore"):
            self.spend("restore", RESTORE)
        self.step = progress.first_step = progress.current_step = self.committed
        progress.has_begun = True
        progress.begin("training")
        self.spend("startup", COMPILING)

    def train(self, seconds):
        for _ in range(round(seconds * 10 / self._loop)):
            self.clock.sleep(self._loop / 10)
            self.step = self.progress.current_step = self.step + self._loop
            self.trained += self._loop
            if self.step - self.committed >= self._save_every:
                self.save()
            self.job.events.publish(StepEnded(self.step))

    def save(self):
        with self.progress.doing("saving"):
            self.spend("saving", PAUSE)
        if self.clock.time() >= self.down_until:
            self.committed, prefix = self.step, f"model.ckpt-{self.step}"
            self.bucket.put(names.STATE, f'model_checkpoint_path: "{prefix}"\n'.encode())
            self.job.events.tell("committed", "", step=self.step)

    def outage(self, seconds, starves):
        self.down_until = self.clock.time() + seconds
        self.spend("outage", seconds + 5) if starves else self.train(seconds + 5)

    def end(self, state, cause=None):
        self.save()
        self.progress.begin("ending")
        self.job.events.publish(JobEnded(state, cause))
        self.journal.close()
        self.job.clock.cancel()

    def kill(self, loses_machine=False):
        """A new machine's clock is an hour off from the last one's."""
        time, host = self.job.clock.time() - 1, socket.gethostname()
        error = "the bucket is down" if self.clock.time() < self.down_until else None
        beat = Heartbeat("running", host, os.getpid(), time, self.step, error=error)
        self._left_here = None if loses_machine else beat
        self._error += 3600 * loses_machine
        self.job.clock.cancel()
