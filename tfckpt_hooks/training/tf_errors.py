"""Tells what caused an error of TensorFlow's, and whether another attempt is worth making.

It goes by their words, since a failing bucket and a lost worker raise the same types.
"""

from __future__ import annotations

import collections
import enum
import math
import re
from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import (
    CheckpointError,
    RetriesExhausted,
    SettingError,
    StoreError,
    TransientError,
)

# On these, MonitoredSession makes a new session.
PREEMPTION_ERRORS = (tf.errors.AbortedError, tf.errors.UnavailableError)

# RestoreV2 meets a failed listing by trying the V1 format, so a 503 can come out as any error.
_OUTAGE = re.compile(r"retry attempts failed|HTTP response code (408|429|5\d\d)|libcurl code")
_DENIED = re.compile(r"HTTP response code 40[13]")
_UNPAID = re.compile("requester.?pays", re.IGNORECASE)
_UNSEEN = re.compile(r"(?:Failed to find any matching files for|is not a valid checkpoint:) (.+)")
_NO_CHECKPOINT = "perhaps your file is in a different file format"
_BAD_READ = re.compile(
    "DATA_LOSS|Data loss|[Cc]hecksum|not an sstable|contents are inconsistent|corrupted"
    "|Read (less|fewer) bytes"
)
# What shows that a Python error passes on TensorFlow's words, and is not the user's own.
_OF_TENSORFLOW = re.compile("gs://|retry attempts failed|is not a valid checkpoint")
_NAMES = re.compile(r"\S*/\S*|Key \S+|(?:Detected at node|Node:) '.*|^ +File .*\n.*", re.M)
_SESSION_GONE = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.FailedPreconditionError,  # The worker has come back without its variables.
)
# A worker adds its last few warnings to an error, however long ago they were.
_OLD_LOGS = re.compile(r"Recent warning and error logs:.*?(?=\n[\w :]*From /job:|\n=====|\Z)", re.S)


class Cause(enum.Enum):
    OUTAGE = enum.auto()
    DENIED = enum.auto()
    UNPAID = enum.auto()  # A requester-pays bucket.
    UNSEEN = enum.auto()  # A checkpoint is not there, or one listing of it failed.
    BAD_READ = enum.auto()  # One flipped bit or short read, or else damage.
    LOST_HOST = enum.auto()
    OTHER = enum.auto()


# How many errors of each cause are followed by another attempt. The deadline ends them all.
READING: Mapping[Cause, float] = {Cause.OUTAGE: math.inf, Cause.UNSEEN: 3, Cause.BAD_READ: 3}


def classify(error: BaseException) -> Cause:
    if isinstance(error, CheckpointError):  # Ours quote errors that were judged already.
        return Cause.OTHER
    words, is_from_an_op = own_words(error), isinstance(error, tf.errors.OpError)
    if not (is_from_an_op or _OF_TENSORFLOW.search(words)):
        return Cause.OTHER
    prose = _NAMES.sub("", words)
    is_bad_read = isinstance(error, tf.errors.DataLossError) or _BAD_READ.search(prose)
    signs = {
        Cause.OUTAGE: _OUTAGE.search(words),
        Cause.UNPAID: _UNPAID.search(prose),
        Cause.DENIED: _DENIED.search(words),
        Cause.UNSEEN: _UNSEEN.search(words),
        Cause.BAD_READ: is_from_an_op and is_bad_read and _NO_CHECKPOINT not in words,
        Cause.LOST_HOST: isinstance(error, PREEMPTION_ERRORS),
    }
    return next((cause for cause, sign in signs.items() if sign), Cause.OTHER)


def as_attempt(
    doing: str,
    run: Callable[[], Any],
    is_whole: Callable[[str], bool],
    budgets: Callable[[], Mapping[Cause, float]] = lambda: READING,
    remedies: Mapping[Cause, str] | None = None,
) -> Callable[[], Any]:
    """Wraps `run` for a `Retrier`: an error within its cause's budget becomes a TransientError.

    Any other is raised as it is, or with its cause's remedy if there is one. A checkpoint that
    TensorFlow does not see is looked for again only if it is in a bucket, and `is_whole` there.
    """
    failures: collections.Counter[Cause] = collections.Counter()
    advice = {Cause.UNSEEN: "It is there, and every worker must see it.", **(remedies or {})}

    def attempt() -> Any:
        try:
            return run()
        except Exception as error:
            cause = classify(error)
            budget = budgets().get(cause, 0)
            if cause is Cause.UNSEEN and not (budget and _is_in_bucket(error, is_whole)):
                raise
            failures[cause] += 1
            problem = f"cannot {doing}: {brief(error)}"
            if failures[cause] <= budget:
                raise TransientError(problem) from error
            if cause in advice:
                raise CheckpointError(f"{problem}. {advice[cause]}") from error
            raise

    return attempt


def is_from_bucket(error: BaseException) -> bool:
    """Tells whether TensorFlow's own client met an outage."""
    return classify(error) is Cause.OUTAGE


def session_is_gone(error: Any, tried_enough: bool) -> bool:
    """Tells whether a host has forgotten the session, or is out of reach after enough tries."""
    if is_from_bucket(error) or "HTTP response code" in own_words(error):
        return False
    unreachable = isinstance(error, tf.errors.UnavailableError)
    return isinstance(error, _SESSION_GONE) or (unreachable and tried_enough)


def brief(error: Any) -> str:
    """Describes a TensorFlow error in one line, without its Python stack."""
    text = own_words(error).partition("Original stack trace")[0]
    text = text.rpartition("Node: '")[2].partition("\n\n\n")[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:600]}"


def own_words(error: BaseException) -> str:
    return _OLD_LOGS.sub("", str(getattr(error, "message", None) or error))


def _is_in_bucket(unseen: BaseException, is_whole: Callable[[str], bool]) -> bool:
    path = _UNSEEN.findall(own_words(unseen))[0].strip()
    try:
        return path.startswith("gs://") and is_whole(path)
    except RetriesExhausted:
        raise
    except (SettingError, StoreError):  # We may not look, so TensorFlow's word stands.
        return False
