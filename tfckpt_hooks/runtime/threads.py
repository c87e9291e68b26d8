"""Background threads."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
from concurrent.futures import Future
from typing import Any, Callable, Iterable, TypeVar

T = TypeVar("T")
_NICER_BY = 4  # At 10, steps that fill every core leave a save a tenth of one.


class ThreadPool:
    """A pool of daemon threads, started as needed; with none, tasks run in the caller.

    ThreadPoolExecutor would not do: once the interpreter is exiting, which is when the last
    checkpoint may be draining, it refuses new work and waits without limit for the old.
    """

    def __init__(self, count: int, name: str, low_priority: bool = False) -> None:
        self._low_priority = low_priority
        self._count = count
        self._name = name
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._closed = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._count and not self._closed:
                self._tasks.put((future, task))
                if len(self._threads) < self._count:
                    self._threads.append(start_thread(self._name, self._work))
                return future
        future.set_result(task())
        return future

    def run_all(self, tasks: Iterable[Callable[[], T]]) -> list[T]:
        return results([self.submit(task) for task in tasks])

    def close(self, timeout: float) -> bool:
        """Lets queued tasks run. Returns whether they were done in time."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        return all(join(thread, timeout) for thread in self._threads)

    def _work(self) -> None:
        if self._low_priority:
            yield_to_training()
        for future, task in iter(self._tasks.get, None):
            _settle(future, task)
            del future, task


def yield_to_training() -> None:
    """Lowers this thread's CPU priority for good. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICER_BY
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)


def results(futures: list[Future[T]]) -> list[T]:
    """Waits for all. At the first failure it cancels those that have not begun, and raises."""
    try:
        done, _ = concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        for future in done:
            future.result()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def in_background(name: str, task: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    start_thread(name, lambda: _settle(future, task))
    return future


def is_done(future: Future[Any], timeout: float) -> bool:
    return not concurrent.futures.wait([future], timeout).not_done


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"tfckpt-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread, timeout: float) -> bool:
    with contextlib.suppress(RuntimeError):  # It is the calling thread.
        thread.join(timeout)
    return not thread.is_alive()


def _settle(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
