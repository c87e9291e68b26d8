"""Starts a session at the step that recovery chose, or not at all."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats.names import prefix_of, step_of
from tfckpt_hooks.policy.fallback import SLOWEST_SOUND_SPEED
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.publisher import IAM_SECONDS, Resume
from tfckpt_hooks.runtime.threads import in_background, is_done
from tfckpt_hooks.runtime.waiting import Patience
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.storage.retrying import Retrier, RetriesExhausted
from tfckpt_hooks.storage.store import TransientError
from tfckpt_hooks.training.tf_errors import BadReads, brief, may_pass

_DENIED = re.compile(r"HTTP response code 40[13]")
_UNSEEN = re.compile(r"Failed to find any matching files|is not a valid checkpoint")
_HEADER_VARIABLE = "GCS_ADDITIONAL_REQUEST_HEADER"
_UNSEEN_ATTEMPTS = 4
_STAT_CACHE_SECONDS = 8.0


def restore(
    writer: BackgroundPublisher,
    resume: Resume,
    create: Callable[[str | None], Any],
    size: int,
    worked: bool,
) -> Any:
    """If an earlier session `worked`, a permission that is missing now may come back."""
    unseen, bad_reads = 0, BadReads()
    denied_until = time.monotonic() + (
        min(IAM_SECONDS, writer.settings.retry.deadline) if worked else 0
    )

    def attempt() -> Any:
        nonlocal unseen
        writer.check()
        try:
            return _within_limit(writer, resume, create, size)
        except (tf.errors.OpError, ValueError) as error:
            text = str(error)
            problem = f"cannot start a session from {resume.path or 'scratch'}: {brief(error)}"
            if _DENIED.search(text):
                if time.monotonic() >= denied_until:
                    raise CheckpointError(
                        f"{problem}. Workers restore with their own identity: give the TPU's "
                        "service account roles/storage.objectViewer on the bucket."
                    ) from error
            elif re.search("requester.?pays", text, re.IGNORECASE):
                raise CheckpointError(f"{problem}. {_billing_remedy(writer)}") from error
            elif _UNSEEN.search(text):
                unseen += 1
                if unseen == _UNSEEN_ATTEMPTS:
                    raise CheckpointError(f"{problem}. Every worker must see that path.") from error
            elif not may_pass(error) and not bad_reads.excuse(error):
                if not bad_reads.count or not resume.path:
                    raise
                folder = shlex.quote(resume.path.rpartition("/")[0])
                raise CheckpointError(
                    f"{problem}. It was read {bad_reads.count} times. To see whether it is "
                    f"damaged: tfckpt verify {folder} --deep"
                ) from error
            raise TransientError(problem) from error

    return keep_trying(writer, attempt)


def keep_trying(writer: BackgroundPublisher, attempt: Callable[[], Any]) -> Any:
    # `max_attempts` is for requests; a preempted pod may take any number to come back.
    policy = dataclasses.replace(writer.settings.retry, max_attempts=None)
    run = writer.publisher.run
    try:
        return Retrier(policy, run.clock, run.rng, run.journal.note_retry).call(attempt)
    except RetriesExhausted as error:
        raise CheckpointError(f"{error}. Nothing was changed; start the job again.") from error


def warn_if_tensorflow_cannot_pay(writer: BackgroundPublisher) -> None:
    """Its client has no setting for a billing project, and reads this variable as it loads."""
    if writer.settings.user_project and _HEADER_VARIABLE not in os.environ:
        logger.warning("user_project does not cover restores. %s", _billing_remedy(writer))


def _billing_remedy(writer: BackgroundPublisher) -> str:
    project = writer.settings.user_project or "PROJECT"
    return f"Start the job and its workers with {_HEADER_VARIABLE}=x-goog-user-project:{project}"


def require_step(resume: Resume, actual: int, shared_workers: bool) -> None:
    """Workers that train asynchronously may have moved the step on since the restore."""
    if resume.step is None or actual == resume.step or (shared_workers and actual > resume.step):
        return
    raise CheckpointError(
        f"The session starts at step {actual}, though {resume.path} was restored. Check that the "
        "Saver's var_list has the global step. If the checkpoint's number is not its step, rename "
        "it, also in the state file, so that it ends in no number."
    )


def wait_until_tensorflow_sees(location: Location, path: str | None) -> None:
    """TensorFlow caches the state file's size, and misreads the file while that is stale."""
    if location.bucket is None or path is None:
        return
    give_up = time.monotonic() + _STAT_CACHE_SECONDS

    def poll() -> bool:
        while time.monotonic() < give_up:
            state = tf.train.get_checkpoint_state(str(location))
            seen = state.model_checkpoint_path if state else ""
            if prefix_of(seen) == prefix_of(path) or step_of(seen) > step_of(path):
                return True
            time.sleep(0.5)
        return False

    # On another thread, since in an outage TensorFlow's read takes minutes.
    seen = in_background("state-check", poll)
    if not (is_done(seen, _STAT_CACHE_SECONDS + 1) and not seen.exception() and seen.result()):
        logger.warning("%s is committed, but TensorFlow cannot read the state file just now.", path)


def _within_limit(
    writer: BackgroundPublisher, resume: Resume, create: Callable[[str | None], Any], size: int
) -> Any:
    """On a thread that can be left behind, since a frozen worker holds it for ever."""
    if tf.distribute.has_strategy():  # Its scope belongs to this thread.
        return create(resume.path)
    graph, retry = tf.get_default_graph(), writer.settings.retry

    def create_in_graph() -> Any:
        with graph.as_default():
            return create(resume.path)

    def describe() -> str:
        source = resume.path or "scratch"
        return f"a session is starting from {source}. Check the workers and the bucket"

    limit = max(retry.deadline, retry.stall_timeout) + size / SLOWEST_SOUND_SPEED
    patience = Patience(writer.clock, limit, describe)
    session = in_background("restore", create_in_graph)
    while not is_done(session, 0.2):
        patience.check()
    return session.result()
