"""One fetch signature for everything that a route asks of the hosts.

Each new set of feeds and fetches costs the master a pass over the whole graph, and training waits
meanwhile. A signature for each segment is the obvious way to address one host, but a pod's graph
has millions of ops and dozens of hosts. So every call runs the same ops, and a feed switches all
but one *line* of them off. The price: a call needs an answer from every host, however brief.
"""

from __future__ import annotations

import os
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.training.snapshot.snapshot import Snapshot, SnapshotLost
from tfckpt_hooks.training.tf_errors import brief, session_is_gone

_ATTEMPTS = 3


class Switchboard:
    def __init__(self) -> None:
        # The line, its numbers, then its texts. One feed, as each is a request from every host.
        self.order = tf.placeholder(tf.string, [None], "order")
        self.targets: list[Any] = []
        self.outputs: list[Any] = []
        self._line_count = 0

    def add_line(self, host: str) -> Line:
        self._line_count += 1
        return Line(self, str(self._line_count).encode(), host)

    def warm_up(self, session: Any) -> None:
        """Makes the graph pass now, or several first calls at once would each make it."""
        self.run(session, [b"", b""])

    def run(self, session: Any, order: list[bytes], **options: Any) -> list[Any]:
        feed = {self.order: np.array(order, object)}
        outputs: list[Any] = session.run((self.targets, self.outputs), feed, **options)[1]
        return outputs


class Line:
    """One job of a host's. Ops that depend on `numbers` or `texts` run only when it is called."""

    def __init__(self, board: Switchboard, name: bytes, host: str) -> None:
        self._board = board
        self._name = name
        self._host = host
        self._positions: list[int] = []
        with tf.device(host):
            called = tf.equal(board.order[0], name)
            self._unused, order = tf.raw_ops.Switch(data=board.order, pred=called)
            self.numbers = tf.io.decode_raw(order[1], tf.int64)
            self.texts = order[2:]

    def add_target(self, op: Any) -> None:
        self._board.targets.append(op)

    def add_output(self, tensor: Any) -> None:
        """Makes `call` return it. It is empty while the line is off, as a fetch needs a value."""
        with tf.device(self._host):
            with tf.control_dependencies([tf.identity(self._unused)]):
                empty = tf.constant(np.zeros(0, tensor.dtype.as_numpy_dtype), tensor.dtype)
            self._positions.append(len(self._board.outputs))
            self._board.outputs.append(tf.raw_ops.Merge(inputs=[tensor, empty])[0])

    def call(
        self, session: Any, numbers: Any = (), texts: Sequence[str] = (), **options: Any
    ) -> list[Any]:
        """Returns the values of this line's outputs. A Snapshot will do for a session."""
        packed = np.asarray(numbers, "<i8").tobytes()
        order = [self._name, packed, *map(os.fsencode, texts)]
        outputs = self._board.run(session, order, **options)
        return [outputs[position] for position in self._positions]


def call_patiently(line: Line, snapshot: Snapshot, numbers: Any, where: object) -> list[Any]:
    """Calls a line that only reads the snapshot, and tries again if its host fails."""
    attempt = 0
    while True:
        attempt += 1
        snapshot.check()
        try:
            return line.call(snapshot, numbers)
        except tf.errors.OpError as error:
            if session_is_gone(error, attempt == _ATTEMPTS):
                raise SnapshotLost(f"{where} is out of reach ({brief(error)})") from error
            if attempt == _ATTEMPTS:
                raise CheckpointError(
                    f"step {snapshot.step} cannot be fetched from {where}: {brief(error)}. Check "
                    "that host, then restart the job."
                ) from error
        snapshot.sleep(attempt)
