"""Route "local": SaveV2 writes the snapshot straight into the stage."""

from __future__ import annotations

import errno
import functools
import os

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import parse_index
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.pending import PendingCheckpoint
from tfckpt_hooks.training.routes.base import Route, write_segments
from tfckpt_hooks.training.snapshot.plan import Segment
from tfckpt_hooks.training.snapshot.snapshot import Snapshot, SnapshotLost
from tfckpt_hooks.training.snapshot.switchboard import Switchboard
from tfckpt_hooks.training.tf_errors import brief

# In the calling thread, or the write would take one of the few threads that training runs on.
_IN_THIS_THREAD = tf.RunOptions(inter_op_thread_pool=-1)
_SEGMENTS_AT_ONCE = 2  # One thread cannot fill a fast disk; many would take cores from training.


class LocalRoute(Route):
    is_local = True

    def __init__(self, segments: list[Segment], board: Switchboard, clock: Clock) -> None:
        self._segments = segments
        self._clock = clock
        self._lines = [board.add_line(segment.host) for segment in segments]
        for segment, line in zip(segments, self._lines):
            with tf.device(segment.host):
                save = tf.raw_ops.SaveV2(
                    prefix=line.texts[0],
                    tensor_names=[item.name for item in segment.items],
                    shape_and_slices=[item.slice_spec for item in segment.items],
                    tensors=segment.sources,
                )
            line.add_target(save)

    def fill(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        pending.reserve(sum(map(snapshot.size_of, self._segments)))
        add = functools.partial(self._add, pending, snapshot)
        write_segments(self._clock, self._segments, add, _SEGMENTS_AT_ONCE)

    def _add(self, pending: PendingCheckpoint, snapshot: Snapshot, segment: Segment) -> None:
        prefix = pending.save.folder / f"writing{segment.number}"
        path = pending.segment_path(segment.id)
        with snapshot.working_on(segment, path):
            self._write(snapshot, segment.number, str(prefix))
            os.replace(prefix.with_suffix(f".{names.data_suffix(0, 1)}"), path)
            index_path = prefix.with_suffix(f".{names.INDEX}")
            index = parse_index(index_path.read_bytes())
            index_path.unlink()
            pending.add_segment(segment.id, index)
        snapshot.note_progress()

    def _write(self, snapshot: Snapshot, number: int, prefix: str) -> None:
        try:
            self._lines[number].call(snapshot, texts=[prefix], options=_IN_THIS_THREAD)
        except tf.errors.CancelledError as error:
            raise SnapshotLost("its session was closed") from error
        except tf.errors.OpError as error:
            if any(os.strerror(code) in error.message for code in (errno.ENOSPC, errno.EDQUOT)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), prefix) from error
            raise CheckpointError(
                f"step {snapshot.step} could not be staged: {brief(error)}. Check the disk."
            ) from error
