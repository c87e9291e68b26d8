"""Summaries that the graph writes itself, as a `host_call` does. The client sends them instead."""

from __future__ import annotations

import math
import os
from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.training.patches import summary_ops, tpu
from tfckpt_hooks.training.snapshot.switchboard import Line, Switchboard
from tfckpt_hooks.training.summaries.event_files import EventFiles
from tfckpt_hooks.training.tf_errors import brief

_FETCH_INTERVAL = 2.0
_CATCH_UP_LIMIT = 5.0


class HostSummaries:
    """Has the graph queue its summaries, and fetches them.

    It leaves the graph alone if no writer in it can be held up by a bucket or by `model_dir`.
    """

    def __init__(
        self, event_files: EventFiles, board: Switchboard, hooks: list[Any], clock: Clock
    ) -> None:
        self._clock, self._event_files = clock, event_files
        graph = tf.get_default_graph()
        logdirs = summary_ops.find_writers(graph)
        self._lines: dict[Line, str | None] = {}  # With the folder, once that is known.
        self._fetched = -math.inf
        self._saved: int | None = None
        self._hooks = hooks
        if all(
            logdir and not logdir.startswith("gs://") and not event_files.is_in_model_dir(logdir)
            for logdir in logdirs.values()
        ):
            return
        if summary_ops.makes_writers_as_it_runs(graph):
            logger.warning(
                "The graph's summaries are written by TensorFlow, so an outage can hang training: "
                "a writer is made inside a loop or the TPU's step. Make it outside, or with "
                "tf.compat.v2.summary.create_file_writer."
            )
            return
        queues = summary_ops.replace_with_queues(graph, list(logdirs))
        if all(logdirs.values()):  # Or the op that would open the file must tell its folder.
            tpu.drop_writer_upkeep(hooks)
        for queue, (op, logdir) in zip(queues, logdirs.items()):
            line = board.add_line(op.device)
            with tf.device(op.device), tf.control_dependencies([line.numbers]):
                batch = queue.dequeue_many(queue.size())
            for column in batch:
                line.add_output(column)
            self._lines[line] = logdir

    def fetch_if_due(self, session: Any, saved_step: int | None) -> None:
        """Fetches every 2 s, and after each save so that a saved step's outlive their host."""
        if saved_step != self._saved or self._clock.monotonic() - self._fetched >= _FETCH_INTERVAL:
            self._saved = saved_step
            self._fetch(session)

    def let_the_host_call_finish(self) -> None:
        """Waits briefly for the last summaries, before an exit that skips the hooks' `end`."""
        limit = min(_CATCH_UP_LIMIT, max(0, self._clock.time_left() / 4))
        if self._lines and not tpu.empty_outfeed(self._hooks, limit):
            logger.warning("The last steps' summaries are dropped: the host_call is still behind.")

    def fetch_last(self, session: Any) -> None:
        try:
            self._fetch(session)
        except (tf.errors.OpError, RuntimeError) as error:
            logger.warning("Summaries that were still on a host are lost: %s.", brief(error))

    def _fetch(self, session: Any) -> None:
        self._fetched = self._clock.monotonic()
        for line in self._lines:
            for wall_time, step, kind, payload in zip(*line.call(session)):
                if kind.decode() == summary_ops.FOLDER:
                    self._lines[line] = os.fsdecode(payload)
                elif logdir := self._lines[line]:
                    event = _event(wall_time, step, kind, payload)
                    self._event_files.writer_for(logdir).add_event(event)


def _event(wall_time: float, step: int, kind: bytes, payload: bytes) -> Any:
    if kind.decode() == summary_ops.EVENT:
        return tf.Event.FromString(payload)
    if kind.decode() == summary_ops.GRAPH:
        return tf.Event(wall_time=wall_time, step=int(step), graph_def=payload)
    summary = tf.Summary.FromString(payload)
    for value in summary.value:
        if not value.metadata.ByteSize():  # The writing op leaves an empty one out.
            value.ClearField("metadata")
    return tf.Event(wall_time=wall_time, step=int(step), summary=summary)
