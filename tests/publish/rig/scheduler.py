"""Runs blocking code in virtual time: threads, of which only one ever runs, in a fixed order."""

from __future__ import annotations

import heapq
import itertools
import threading

from tests.publish.rig.world import Killed, VirtualClock


class Scheduler(VirtualClock):
    """The thread that makes it takes part too, and is the one that a failure is raised in."""

    def __init__(self):
        super().__init__()
        self._due = []
        self._order = itertools.count()
        self._main = self._running = _held_lock()
        self._threads = []
        self._failure = None
        self._closed = False

    def call_later(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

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
        if self._closed:
            raise Killed
        baton = self._running
        self.call_later(max(0, seconds), baton)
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
