"""Runs blocking code in virtual time: threads, of which only one ever runs, in a fixed order."""

from __future__ import annotations

import heapq
import itertools
import math
import threading

from tfckpt_hooks.runtime.clock import POLL_SECONDS, Clock

EPOCH = 1_600_000_000.0


class Killed(BaseException):
    """Unwinds a job that is dead. Its gate lets nothing through on the way."""


class VirtualClock:
    """For one thread: a wait moves the time on at once."""

    def __init__(self):
        self.now = EPOCH

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(0, seconds)

    def block(self, condition, seconds):
        if condition():
            return True
        assert math.isfinite(seconds), "it would wait for ever"
        self.sleep(seconds)
        return bool(condition())

    def wake(self):
        pass


class ProcessClock(Clock):
    """The world's time, with a hurry and a cancel of one process's own."""

    def __init__(self, world):
        super().__init__()
        self.monotonic = self.time = world.time
        self.block, self.wake = world.block, world.wake
        self._world = world

    def start_thread(self, name, target):
        self._world.spawn(target)

    def sleep(self, seconds):
        if seconds > 0:
            self.block(lambda: self.cancelled, seconds)
        self.check()


class JobClock(ProcessClock):
    """For a job without threads, whose waits nothing cuts short."""

    def sleep(self, seconds):
        self._world.sleep(seconds)

    def back_off(self, seconds, until=None):
        self._world.sleep(seconds)


class Scheduler(VirtualClock):
    """The thread that makes it takes part too, and is the one that a failure is raised in."""

    def __init__(self, poll=POLL_SECONDS):
        super().__init__()
        self._poll = poll
        self._blocked = []
        self._woken = False
        self._due = []
        self._order = itertools.count()
        self._main = self._running = _held_lock()
        self._threads = []
        self._failure = None
        self._closed = False

    def call_later(self, seconds, action):
        self._call_at(self.now + seconds, action)

    def spawn(self, target):
        baton = _held_lock()

        def run():
            baton.acquire()
            try:
                if not self._closed:
                    target()
            except Killed:
                pass
            except BaseException as error:
                self._failure = self._failure or error
            if not self._closed:
                self._running = self._next()
                self._running.release()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._threads.append((thread, baton))
        self.call_later(0, baton)

    def sleep(self, seconds):
        self.call_later(max(0, seconds), self._running)
        self._hand_over()

    def block(self, condition, seconds):
        """The condition is looked at by whichever thread is running, which saves a switch."""
        if condition():
            return True
        if seconds <= 0:
            return False
        baton, give_up, outcome = self._running, self.now + seconds, []

        def look():
            try:
                if condition():
                    outcome.append(True)
                elif self.now >= give_up:
                    outcome.append(False)
            except BaseException as error:
                outcome.append(error)
            if outcome:
                self._blocked.remove(look)
                self.call_later(0, baton)

        def poll():
            if not outcome:
                look()
            if not outcome:
                self._call_at(min(self.now + self._poll, give_up), poll)

        self._blocked.append(look)
        self._call_at(min(self.now + self._poll, give_up), poll)
        self._hand_over()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0]

    def wake(self):
        if self._blocked and not self._woken:
            self._woken = True
            self.call_later(0, self._look_at_all)

    def _look_at_all(self):
        self._woken = False
        for look in list(self._blocked):
            look()

    def _call_at(self, time, action):
        heapq.heappush(self._due, (time, next(self._order), action))

    def _hand_over(self):
        if self._closed:
            raise Killed
        baton = self._running
        self._running = self._next()
        if self._running is not baton:
            self._running.release()
            baton.acquire()
        if self._closed:
            raise Killed
        if self._failure:
            raise self._failure

    def close(self):
        self._closed = True
        for thread, baton in self._threads:
            if baton.locked():
                baton.release()
            thread.join()

    def _next(self):
        """Runs the calls that come first, and returns the baton of the thread to wake."""
        while not self._failure:
            self.now, _, item = heapq.heappop(self._due)
            if not callable(item):
                return item
            try:
                item()
            except BaseException as error:
                self._failure = error
        return self._main


def _held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock
