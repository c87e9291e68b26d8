"""The sessions of one `evaluate` or `predict`, which starts over if its data cannot be read."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import crc
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches import tpu
from tfckpt_hooks.training.patches.graph_edits import op_types_in_functions
from tfckpt_hooks.training.patches.readers import make_sessions_by
from tfckpt_hooks.training.rebuilds import Rebuilds
from tfckpt_hooks.training.restoring.attempts import start_reader
from tfckpt_hooks.training.restoring.parallel import ParallelRestore
from tfckpt_hooks.training.tf_errors import PREEMPTION_ERRORS, brief, is_from_bucket

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class ReaderSessions(tf.train.SessionRunHook):  # type: ignore[misc]
    """Restores each session in parallel, and ends one whose TPU has lost its input.

    Off a TPU, TensorFlow makes a new session by itself after such a failure. On one, it hangs.
    """

    def __init__(self, connection: Connection, rate: RateLimit, path: str) -> None:
        self.has_begun = False
        self._connection, self._path = connection, path
        self._restorer, self._rebuilds = ParallelRestore(connection, rate), Rebuilds(connection)
        self._starts = self._runs = 0  # Of the input, and in this session.
        self._session: Any = None
        self._cause: Exception | None = None  # Of this session's end.
        self._is_unfed = False

    def begin(self) -> None:
        self.has_begun = True
        self._patches, hooks = make_sessions_by(self._restorer.prepare, self._make)
        graph = tf.get_default_graph()
        kinds = {op.type for op in graph.get_operations()} | op_types_in_functions(graph)
        self._runs_python = bool(kinds & _PYTHON_OPS or tf.get_collection("queue_runners"))
        tpu.intercept_feed_errors(hooks, self._handle_feed_error)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._runs += 1

    def once_each(self, predictions: Iterable[Any]) -> Iterator[Any]:
        """Yields each prediction once, though a new session repeats them. Raises if they differ."""
        starts, seen, given, checksum = self._starts, 0, 0, 0
        expected: dict[int, int] = {}  # The checksum after the first that was given, and the last.
        for prediction in predictions:
            if starts != self._starts:
                starts, seen, checksum = self._starts, 0, 0
            for value in tf.nest.flatten(prediction):
                checksum = crc.crc32c(_bytes_of(value), checksum)
            if expected.get(seen + 1, checksum) != checksum or (seen < given and self._runs_python):
                break
            seen += 1
            if seen > given:
                given, expected = seen, {1: expected.get(1, checksum), seen: checksum}
                yield prediction
        if seen < given:
            raise CheckpointError(
                f"predict had to start over after {given:,} predictions, and cannot tell where to "
                "go on, as with a shuffled input, one that comes from Python, or sampling. Call it "
                "again. Under `tfckpt run`, TensorFlow waits for the data and does not start over."
            )

    def _make(self, create: Callable[[], Any]) -> Any:
        if self._session:
            logger.warning("The session for %s has failed, so its input starts over.", self._path)
            # Python may go on with a stream, which is right unless a read has failed.
            self._starts += not self._runs_python or bool(
                self._cause and is_from_bucket(self._cause)
            )
            self._rebuilds.pause(self._runs, self._cause)
        session = start_reader(self._connection, self._path, self._restorer, create)
        session.run = functools.partial(self._run, session, session.run)
        self._session, self._cause, self._is_unfed, self._runs = session, None, False, 0
        return session

    def _run(self, session: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except (tf.errors.OpError, RuntimeError) as error:
            if session is self._session and self._is_unfed:
                raise tf.errors.AbortedError(None, None, brief(self._cause)) from error
            if session is self._session and isinstance(error, PREEMPTION_ERRORS):
                self._cause = error
            raise

    def _handle_feed_error(self, feed: str, error: Exception, session: Any) -> bool:
        if session is not self._session or self._is_unfed:
            return True  # Closing its session is what ended the thread.
        if isinstance(error, PREEMPTION_ERRORS):
            self._cause, self._is_unfed = error, True
            in_background(self._connection.clock, "close", session.close)
        return False


def _bytes_of(value: Any) -> bytes:
    is_numbers = isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject
    return bytes(value.tobytes()) if is_numbers else ascii(value).encode()
