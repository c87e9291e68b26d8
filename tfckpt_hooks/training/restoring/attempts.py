"""Starts a session at the step that recovery chose, or not at all."""

from __future__ import annotations

import functools
import math
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, RetriesExhausted
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.publish.health import Health
from tfckpt_hooks.publish.recoverer import Recovery
from tfckpt_hooks.run.reader import is_whole
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import StallLimit, ticks, wait_until
from tfckpt_hooks.storage.connection import IAM_SECONDS, Connection
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.training.restoring.parallel import ParallelRestore
from tfckpt_hooks.training.restoring.source import damage_remedy
from tfckpt_hooks.training.tf_errors import READING, Cause, as_attempt

_HEADER_VARIABLE = "GCS_ADDITIONAL_REQUEST_HEADER"
_STAT_CACHE_SECONDS = 8.0


def restore(
    connection: Connection,
    health: Health,
    path: str | None,
    create: Callable[[str | None], Any],
    restorer: ParallelRestore,
    worked: bool,
) -> Any:
    """Creates the training session, waiting for lost hosts as stock does, and for the bucket.

    If an earlier session `worked`, a permission that is missing now may come back.
    """
    clock, retry = connection.clock, connection.retry
    denied_until = clock.monotonic() + (min(IAM_SECONDS, retry.deadline) if worked else 0)
    remedies = {
        Cause.DENIED: "Workers restore with their own identity: give the TPU's service account "
        "roles/storage.objectViewer on the bucket.",
        Cause.UNPAID: _billing_remedy(connection.user_project),
        **({Cause.BAD_READ: damage_remedy(path)} if path else {}),
    }

    def budgets() -> dict[Cause, float]:
        denials = math.inf if clock.monotonic() < denied_until else 0
        return {**READING, Cause.LOST_HOST: math.inf, Cause.DENIED: denials}

    def start() -> Any:
        health.check()
        return _within_limit(connection, path, restorer, lambda: create(path))

    doing = f"start a session from {path or 'scratch'}"
    look = functools.partial(is_whole, connection)
    return keep_trying(connection, as_attempt(doing, start, look, budgets, remedies))


def start_reader(
    connection: Connection, path: str | None, restorer: ParallelRestore, create: Callable[[], Any]
) -> Any:
    """Creates the session of an `evaluate` or a `predict`."""
    start = functools.partial(_within_limit, connection, path, restorer, create)
    return read_patiently(connection, f"restore {path}", start)


def keep_trying(connection: Connection, attempt: Callable[[], Any]) -> Any:
    try:
        # `max_attempts` is for requests; a preempted pod may take any number to come back.
        return connection.new_retrier(max_attempts=None).call(attempt)
    except RetriesExhausted as error:
        raise CheckpointError(f"{error}. Nothing was changed; start the job again.") from error


def read_patiently(connection: Connection, doing: str, read: Callable[[], Any]) -> Any:
    """Has TensorFlow read, through an outage or a bad read. Its other errors come at once."""
    return keep_trying(connection, as_attempt(doing, read, functools.partial(is_whole, connection)))


def warn_if_tensorflow_cannot_pay(project: str | None) -> None:
    """Warns unless the variable is set that is TensorFlow's only way to name a billing project."""
    if project and _HEADER_VARIABLE not in os.environ:
        logger.warning("user_project does not cover restores. %s", _billing_remedy(project))


def _billing_remedy(project: str | None) -> str:
    project = project or "PROJECT"
    return f"Start the job and its workers with {_HEADER_VARIABLE}=x-goog-user-project:{project}"


def require_step(resume: Recovery, actual: int, shared_workers: bool) -> None:
    """Refuses a session at another step, unless asynchronous workers may have moved it on."""
    if resume.step is None or actual == resume.step or (shared_workers and actual > resume.step):
        return
    raise CheckpointError(
        f"The session starts at step {actual}, though {resume.path} was restored. Check that the "
        "Saver's var_list has the global step. If the checkpoint's number is not its step, rename "
        "it, also in the state file, so that it ends in no number."
    )


def wait_until_tensorflow_sees(clock: Clock, location: Location, path: str | None) -> None:
    """Waits out TensorFlow's cache of the state file's size, with which it misreads the file."""
    if location.bucket is None or path is None:
        return
    give_up = clock.monotonic() + _STAT_CACHE_SECONDS

    def ask() -> bool:
        for _ in ticks(clock, 0.5, lambda: clock.monotonic() >= give_up, at_once=True):
            state = tf.train.get_checkpoint_state(str(location))
            seen = state.model_checkpoint_path if state else ""
            if prefix_of(seen) == prefix_of(path) or step_of(seen) > step_of(path):
                return True
        return False

    sees = in_background(clock, "state-check", ask)  # In an outage one read takes minutes.
    answered = wait_until(clock, sees.done, _STAT_CACHE_SECONDS + 1) and not sees.exception()
    if not (answered and sees.result()):
        logger.warning("%s is committed, but TensorFlow cannot read the state file just now.", path)


def _within_limit(
    connection: Connection, path: str | None, restorer: ParallelRestore, create: Callable[[], Any]
) -> Any:
    """Creates the session on a thread that can be left behind, if a frozen worker holds it."""
    if tf.distribute.has_strategy():  # Its scope belongs to this thread.
        return create()
    graph, clock, retry = tf.get_default_graph(), connection.clock, connection.retry

    def create_in_graph() -> Any:
        with graph.as_default():
            return create()

    doing = f"a session is starting from {path or 'scratch'}. Check the workers and the bucket"
    seconds = max(retry.deadline, retry.stall_timeout)
    session = in_background(clock, "restore", create_in_graph)
    wait_until(clock, session.done, StallLimit(clock, seconds, lambda: doing, restorer.busy_until))
    return session.result()
