"""Decides that a run on remote workers will never return."""

from __future__ import annotations

import functools
import math
import socket
from concurrent.futures import Future
from typing import Callable, Mapping, TypeVar
from urllib.parse import urlsplit

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool, in_background
from tfckpt_hooks.runtime.waiting import LIMITED_ELSEWHERE, StallLimit, Stuck, ticks, wait_until
from tfckpt_hooks.training.tf_errors import brief

T = TypeVar("T")

_ROLL_CALL_INTERVAL = 10.0
_UNFED_SECONDS = 5.0  # A loop may still end on what its feeds have queued, and can then be saved.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_WAIT = 3.0


class RollCall:
    """Finds frozen hosts by greeting their gRPC ports, since a run with one never returns.

    Make it while all hosts are well: one that this machine can never reach is not missed.
    """

    def __init__(self, clock: Clock, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses
        self._pool = ThreadPool(clock, 2 * len(addresses), "roll-call")
        self._first_answers = self._call()

    def silent_hosts(self) -> list[str]:
        before, now = self._pool.results(self._first_answers), self._pool.results(self._call())
        return [host for host, did, does in zip(self._addresses, before, now) if did and not does]

    def _call(self) -> list[Future[bool]]:
        return [self._pool.submit(functools.partial(_answers, a)) for a in self._addresses.values()]


def _answers(address: str) -> bool:
    try:
        place = urlsplit(f"//{address}")
        with socket.create_connection((place.hostname, place.port or 0), _WAIT) as connection:
            connection.sendall(_GREETING)
            return bool(connection.recv(4096))
    except (OSError, ValueError):
        return False


class RunWatch:
    """Gives a run up for a silent host or a dead feed. A long one may only be compiling."""

    def __init__(self, silent_hosts: Callable[[], list[str]], clock: Clock, limit: float) -> None:
        self.gave_up = False
        self.dead_feed: Exception | None = None
        self._silent_hosts = silent_hosts
        self._clock = clock
        self._limit = limit
        self._unfed_since = math.inf
        self._roll_call: Future[list[str]] | None = None
        self._called = -math.inf
        self._silent: list[str] = []
        self._silence: StallLimit | None = None

    def note_dead_feed(
        self, feed: str, error: Exception, refill: Callable[[], None] | None = None
    ) -> None:
        """Gives the loop up, unless `refill` brings it the batches that it lacks.

        TPUEstimator expects the step to fail of the same cause, which it need not.
        """
        if self.dead_feed is not None:
            self._give_the_loop_up()
            return
        cause = f"The TPU's {feed} thread has died of {brief(error)}"
        later = "The loop ends once the data can be read, and training" if refill else "Training"
        logger.warning("%s. %s goes on in a new session.", cause.rstrip("."), later)
        self.dead_feed = tf.errors.AbortedError(None, None, cause)
        if refill:
            refilling = in_background(self._clock, "refill", refill)
            refilling.add_done_callback(self._note_refill)
        else:
            self._give_the_loop_up()

    def outlive(self, task: Callable[[], T], is_saving: Callable[[], bool]) -> T:
        """Runs a task on a thread that can be left behind. `is_saving` may raise."""
        started, result = self._clock.monotonic(), in_background(self._clock, "run", task)
        wait_until(
            self._clock, result.done, LIMITED_ELSEWHERE, lambda: self._check(started, is_saving())
        )
        return result.result()

    def wait_for_every_host(self) -> None:
        """Waits until all hosts answer. Call it through `outlive`, which gives the limit."""
        for _ in ticks(self._clock, 1, lambda: self.gave_up, at_once=True):
            if not self._silent_hosts():
                return
        self._clock.check()

    def _note_refill(self, refill: Future[None]) -> None:
        if refill.exception():
            self._give_the_loop_up()

    def _give_the_loop_up(self) -> None:
        self._unfed_since = min(self._unfed_since, self._clock.monotonic())

    def _check(self, started: float, saving: bool) -> None:
        """Raises if the run that began at `started` cannot end. A save has a watch of its own."""
        self._clock.check()
        now = self._clock.monotonic()
        if self.dead_feed and now - max(started, self._unfed_since) >= _UNFED_SECONDS:
            raise self.dead_feed
        if saving or self._called < started:
            self._called, self._roll_call, self._silence = now, None, None
        elif self._roll_call is None:
            if now - self._called >= min(_ROLL_CALL_INTERVAL, self._limit / 4):
                self._called = now
                self._roll_call = in_background(self._clock, "roll-call", self._silent_hosts)
        elif self._roll_call.done():
            self._silent, self._roll_call = self._roll_call.result(), None
            if not self._silent:
                self._silence = None
            elif self._silence is None:
                logger.warning("Training stands still: %s.", self._describe())
                self._silence = StallLimit(self._clock, self._limit, self._describe)
        if self._silence:
            try:
                self._silence.check()
            except Stuck as error:
                self.gave_up = True
                raise CheckpointError(f"{error} Check that host, then restart the job.") from None

    def _describe(self) -> str:
        return f"no answer from {'; '.join(self._silent)}"
