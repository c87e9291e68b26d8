"""The ops that stand in for a graph's RestoreV2 ops in a run that is fed a ticket."""

from __future__ import annotations

import collections
import uuid
from typing import Any, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.policy import restoring
from tfckpt_hooks.policy.thresholds import Thresholds
from tfckpt_hooks.training.patches.restore_ops import Read, divert
from tfckpt_hooks.training.restoring.buffers import Buffers
from tfckpt_hooks.training.restoring.source import Stored
from tfckpt_hooks.training.snapshot.switchboard import Line, Switchboard


class HostRead(NamedTuple):
    """A call of `line`, with a ticket and a path, has a host read these tensors and keep them."""

    line: Line
    numbers: list[int]


class RestoreGraph:
    """The client feeds the tensors whose numbers are in `fed`, and their hosts read the others."""

    def __init__(
        self, reads: Sequence[Read], stored: list[Stored], connections: int, limits: Thresholds
    ) -> None:
        self.ticket = tf.placeholder_with_default(tf.constant(0, tf.int64), [], "ticket")
        self.buffers = Buffers()
        self.fed: list[int] = []
        self.board = Switchboard()
        self.host_reads: list[HostRead] = []
        self.clear_ops: list[Any] = []  # They free what a failed restore leaves on the hosts.
        self._reads, self._stored, self._connections = reads, stored, connections
        self._limits = limits
        hosts = collections.defaultdict(list)
        for number in sorted(range(len(reads)), key=self._file_order):
            hosts[reads[number].tensor.device].append(number)
        sizes = [sum(stored[number].byte_range.size for number in own) for own in hosts.values()]
        feeds = restoring.should_feed(sizes, connections, limits)
        for host, numbers in hosts.items():
            with tf.device(host):
                self._add_host(host, numbers, [n for n in numbers if feeds and stored[n].is_plain])
        self.clear_ops += self.buffers.clear_ops

    def fits(self, stored: list[Stored]) -> bool:
        """Tells whether these ops can restore that checkpoint too."""
        return all(stored[n].is_plain and stored[n].form == self._stored[n].form for n in self.fed)

    def _file_order(self, number: int) -> tuple[str, int]:
        byte_range = self._stored[number].byte_range
        return byte_range.source.name, byte_range.start

    def _add_host(self, host: str, numbers: list[int], fed: list[int]) -> None:
        is_on = tf.not_equal(self.ticket, 0)
        off, on = map(tf.identity, tf.raw_ops.Switch(data=self.ticket, pred=is_on))
        forms = {number: self._stored[number].form for number in fed}
        values = self.buffers.add_host(forms, on) if fed else {}
        self.fed += fed
        others = [number for number in numbers if number not in values]
        sizes = [self._stored[number].byte_range.size for number in others]
        for run in restoring.share_out(sizes, self._connections, self._limits):
            own = [others[position] for position in run]
            line = self.board.add_line(host)
            self.host_reads.append(HostRead(line, own))
            values.update(zip(own, self._add_read([self._reads[n] for n in own], line, on)))
        divert([self._reads[n] for n in numbers], [values[n] for n in numbers], off.op)

    def _add_read(self, reads: list[Read], line: Line, ticket: Any) -> Any:
        """Returns the tensors. They wait in a staging map, so a failed read costs no other."""
        dtypes, indices = [read.tensor.dtype for read in reads], tf.range(len(reads))
        store = {"dtypes": dtypes, "shared_name": f"tfckpt_{uuid.uuid4().hex}"}
        with tf.control_dependencies([line.numbers]):
            cleared = tf.raw_ops.MapClear(**store)
        with tf.get_default_graph().colocate_with(cleared):
            self.clear_ops.append(tf.raw_ops.MapClear(**store))
            with tf.control_dependencies([cleared]):
                tensors = tf.raw_ops.RestoreV2(
                    prefix=line.texts[0],
                    tensor_names=[read.name for read in reads],
                    shape_and_slices=[read.slice_spec for read in reads],
                    dtypes=dtypes,
                )
            key = line.numbers[0]
            line.add_target(tf.raw_ops.MapStage(key=key, indices=indices, values=tensors, **store))
            return tf.raw_ops.MapUnstage(key=ticket, indices=indices, **store)
