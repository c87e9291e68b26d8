"""Runs a training command until its run is finished, and starts it again as the policy says."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import uuid
from typing import Callable, Iterator, Mapping, Sequence

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.records import START_VARIABLE
from tfckpt_hooks.policy import restarts
from tfckpt_hooks.policy.restarts import Decision, Look, Start
from tfckpt_hooks.policy.units import format_seconds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.process_tree import ProcessTree
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import StallLimit, Stuck, wait_until

_RETRIES = "GCS_RETRY_CONFIG_MAX_RETRIES"
# TensorFlow waits min(first << retries, longest) plus up to 1 s, so these last about 6 hours. The
# shift overflows. With a power of two that gives 0, and one negative wait in 64, which is none.
_PATIENT_READS = {
    _RETRIES: "20000",
    "GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": str(2**17),
    "GCS_RETRY_CONFIG_MAX_DELAY_TIME_US": "1000000",
}
_LONGEST_PREPARATION = 6 * 3600  # A TPU may be long in coming.
_EXIT_SECONDS = 5.0  # After a job's shutdown_grace, and after SIGKILL.


class Supervisor:
    """Takes over this process's signals and children, so it is for a program's main thread."""

    def __init__(
        self,
        look: Callable[[], Look],
        clock: Clock,
        hang_timeout: float | None = None,
        before_restart: str | None = None,
        max_restarts: int | None = None,
        look_every: float = 2.0,
        kill_after: float = 30.0,
    ) -> None:
        self._look, self._clock = look, clock
        self._hang_timeout = hang_timeout
        self._before_restart = before_restart
        self._max_restarts = max_restarts
        self._look_every, self._kill_after = look_every, kill_after
        self._starts: list[Start] = []
        self._signal: signal.Signals | None = None

    def run(self, command: Sequence[str]) -> Decision:
        """Returns why it has ended, and the status to exit with."""
        with self._hearing_signals():
            look = self._fresh_look()
            while look and not self._signal:
                start = restarts.begin(look, uuid.uuid4().hex)
                environment = {**with_patient_reads(os.environ), START_VARIABLE: start.id}
                try:
                    tree = ProcessTree(command, environment)
                except OSError as error:
                    status = 127 if isinstance(error, FileNotFoundError) else 126
                    return Decision(f"Cannot start {command[0]}: {error.strerror}.", status=status)
                status = self._watch(tree, start)
                decision = self._decide()
                if decision is None:
                    return self._stopped(status)
                if decision.delay is None:
                    return decision
                self._prepare_restart(decision.reason, decision.delay)
                look = self._fresh_look()
                if look and (decision := restarts.decide_again(self._starts[-1], look)):
                    return decision
            return self._stopped(None)

    def _watch(self, tree: ProcessTree, start: Start) -> int:
        """Follows one start until all its processes have gone. Returns the command's status."""

        def is_over() -> bool:
            return self._signal is not None or tree.status() is not None

        with contextlib.closing(tree):
            try:
                for look in self._looks(is_over):
                    start = restarts.observe(start, look)
                    seconds = restarts.hung_for(start, self._starts, self._hang_timeout)
                    if seconds is not None:
                        still = format_seconds(round(seconds))
                        logger.warning("No step has ended for %s. Stopping the command.", still)
                        start = start._replace(hung=True)
                        break
            finally:
                status = self._end(tree)
        self._starts.append(start._replace(status=status))
        return status

    def _end(self, tree: ProcessTree) -> int:
        """Ends what is left of a command. A job that is saving gets the time that it asks for."""
        clock = self._clock
        kill_at, stamp = clock.monotonic() + self._kill_after, None

        def is_over() -> bool:
            return tree.terminate() or clock.monotonic() >= kill_at

        for look in self._looks(is_over):
            if look.beat and look.beat.grace_left and look.beat.stamp != stamp:
                stamp = look.beat.stamp
                kill_at = max(kill_at, look.time + look.beat.grace_left + _EXIT_SECONDS)
        if not tree.kill():
            logger.warning("The command did not end after SIGTERM, so it is killed.")
            wait_until(clock, tree.kill, _EXIT_SECONDS)
        status = tree.status()
        return 128 + signal.SIGKILL if status is None else status

    def _decide(self) -> Decision | None:
        """Returns what follows the last start, or None if a signal comes first."""
        while look := self._fresh_look():
            self._starts[-1] = restarts.observe(self._starts[-1], look)
            decision = restarts.decide(self._starts, self._max_restarts)
            if decision:
                return decision
            wait_until(self._clock, lambda: self._signal, self._look_every)
        return None

    def _prepare_restart(self, reason: str, delay: float) -> None:
        logger.warning("%s Starting it again in %s.", reason, format_seconds(delay))
        if wait_until(self._clock, lambda: self._signal, delay) or not self._before_restart:
            return
        tree = ProcessTree(["/bin/sh", "-c", self._before_restart], os.environ)
        with contextlib.closing(tree):
            limit = StallLimit(self._clock, _LONGEST_PREPARATION, lambda: "--before-restart runs")
            try:
                wait_until(self._clock, lambda: self._signal or tree.status() is not None, limit)
            except Stuck as error:
                logger.warning("%s", error)
            if (
                tree.status() is None
            ):  # Otherwise what it leaves running, such as a tunnel, is meant to.
                self._end(tree)
            elif tree.status():
                logger.warning("--before-restart exited with %d. Going on.", tree.status())

    def _looks(self, is_over: Callable[[], object]) -> Iterator[Look]:
        while not wait_until(self._clock, is_over, self._look_every):
            look = self._look_unless(is_over)
            if look:
                yield look

    def _fresh_look(self) -> Look | None:
        """Returns a look that begins now, or None if a signal comes first."""
        return self._look_unless(lambda: self._signal)

    def _look_unless(self, is_over: Callable[[], object]) -> Look | None:
        """Looks on a thread, so that a bucket that does not answer delays no signal."""
        if is_over():
            return None
        looking = in_background(self._clock, "look", self._look)
        wait_until(self._clock, lambda: looking.done() or is_over(), math.inf)
        return looking.result() if looking.done() else None

    def _stopped(self, status: int | None) -> Decision:
        number = self._signal or signal.SIGTERM
        status = 128 + number if status is None else status
        return Decision(f"Stopped by {number.name}.", status=status)

    @contextlib.contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._signal = self._signal or signal.Signals(number)

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would hide the command's end.
        with contextlib.ExitStack() as undo:
            for number in numbers:
                undo.callback(signal.signal, number, signal.signal(number, note))
            yield


def with_patient_reads(environment: Mapping[str, str]) -> dict[str, str]:
    """Adds TensorFlow's retry settings. Our short waits would cut the user's own count short."""
    return {**({} if _RETRIES in environment else _PATIENT_READS), **environment}
