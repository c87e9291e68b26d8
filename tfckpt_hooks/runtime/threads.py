"""Background work, and taking turns. All of it blocks on the clock alone."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, ticks, wait_until

T = TypeVar("T")
_STOP_LIMIT = 10.0
_NICER_BY = 4  # At 10, steps that fill every core leave a save a tenth of one.


class ThreadPool:
    """Daemon threads that live while there are tasks. With a `size` of 0, the caller runs them.

    ThreadPoolExecutor would not do: once the interpreter is exiting, which is when the last
    checkpoint may be draining, it refuses new work and waits without limit for the old.
    """

    def __init__(self, clock: Clock, size: int, name: str, low_priority: bool = False) -> None:
        self._clock = clock
        self._size = size
        self._name = name
        self._low_priority = low_priority
        self._lock = threading.Lock()
        self._tasks: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._threads = 0

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if not self._size:
            future.set_result(task())
            return future
        with self._lock:
            self._tasks.append((future, task))
            if self._threads < self._size:
                self._clock.start_thread(self._name, self._work)
                self._threads += 1
        return future

    def run_all(self, tasks: Iterable[Callable[[], T]]) -> list[T]:
        return self.results([self.submit(task) for task in tasks])

    def results(self, futures: Sequence[Future[T]]) -> list[T]:
        """Waits for all. At the first failure it cancels those that have not begun, and raises."""
        ended: list[Future[T]] = []
        failed: list[Future[T]] = []

        def note(future: Future[T]) -> None:
            (failed if future.cancelled() or future.exception() else ended).append(future)
            if is_over():
                self._clock.wake()

        def is_over() -> bool:
            return bool(failed) or len(ended) == len(futures)

        try:
            for future in futures:
                future.add_done_callback(note)
            wait_until(self._clock, is_over, LIMITED_ELSEWHERE)
            return [future.result() for future in failed[:1] or futures]
        finally:
            for future in futures:
                future.cancel()

    def wait_until_idle(self, limit: float) -> bool:
        return wait_until(self._clock, lambda: not self._threads, limit)

    def _work(self) -> None:
        if self._low_priority:
            yield_to_training()
        while True:
            with self._lock:
                if not self._tasks:
                    self._threads -= 1
                    break
                future, task = self._tasks.popleft()
            _settle(future, task)
        if not self._threads:
            self._clock.wake()


class FairSemaphore:
    """A lock for so many threads `at_once`. They enter in order, but for `urgent` ones."""

    def __init__(self, clock: Clock, at_once: Callable[[], int] = lambda: 1) -> None:
        self.taken = 0
        self._clock = clock
        self._at_once = at_once
        self._lock = threading.Lock()
        self._waiting: collections.deque[object] = collections.deque()

    @contextlib.contextmanager
    def take(self, urgent: bool = False, *checks: Callable[[], None]) -> Iterator[None]:
        """Waits for a turn. The clock's `cancel` ends the wait, and so may `checks`."""
        ticket, entered = object(), False

        def enter() -> bool:
            nonlocal entered
            with self._lock:
                entered = self._waiting[0] is ticket and self.taken < self._at_once()
                if entered:
                    self._waiting.popleft()
                    self.taken += 1
            return entered

        with self._lock:
            self._waiting.insert(0 if urgent else len(self._waiting), ticket)
        try:
            wait_until(self._clock, enter, LIMITED_ELSEWHERE, self._clock.check, *checks)
            self._let_the_next_in()
            yield
        finally:
            with self._lock:
                self.taken -= entered
                if not entered:
                    self._waiting.remove(ticket)
            self._let_the_next_in()

    def _let_the_next_in(self) -> None:
        if self._waiting and self.taken < self._at_once():
            self._clock.wake()


def in_background(clock: Clock, name: str, task: Callable[[], T]) -> Future[T]:
    """Runs a task on a thread that can be left behind, if a disk or a host holds it for ever."""
    future: Future[T] = Future()
    future.add_done_callback(lambda _: clock.wake())
    clock.start_thread(name, lambda: _settle(future, task))
    return future


@contextlib.contextmanager
def repeating(
    clock: Clock,
    name: str,
    seconds: float,
    action: Callable[[], object],
    on_error: Callable[[Exception], object] | None = None,
) -> Iterator[None]:
    """Calls `action` at that interval, until it raises. Without `on_error`, so does the exit."""
    stopped = False

    def repeat() -> None:
        try:
            for _ in ticks(clock, seconds, lambda: stopped):
                action()
        except Exception as error:
            if on_error is None:
                raise
            on_error(error)

    thread = in_background(clock, name, repeat)
    try:
        yield
    finally:
        stopped = True
        clock.wake()
        wait_until(clock, thread.done, _STOP_LIMIT)
    if thread.done():
        thread.result()


def yield_to_training() -> None:
    """Lowers this thread's CPU priority for good. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICER_BY
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)


def _settle(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
