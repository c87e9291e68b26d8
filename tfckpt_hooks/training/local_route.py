"""Route "local": SaveV2 writes the snapshot straight into the stage."""

from __future__ import annotations

import errno
import functools
import os
from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.index import parse_index
from tfckpt_hooks.publish.draft import Draft
from tfckpt_hooks.training.capture import Capture, Route, SnapshotLost, brief, write_shards
from tfckpt_hooks.training.snapshot import Shard

# In the calling thread, or the write would take one of the few threads that training runs on.
_IN_THIS_THREAD = tf.RunOptions(inter_op_thread_pool=-1)
_NO_SHARD = -1
_SHARDS_AT_ONCE = 2  # One thread cannot fill a fast disk; many would take cores from training.


def save_op(shard: Shard, prefix: Any) -> Any:
    """Writes `shard` as a bundle of its own."""
    with tf.device(shard.host):
        return tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[item.name for item in shard.items],
            shape_and_slices=[item.slice_spec for item in shard.items],
            tensors=shard.sources,
        )


class LocalRoute(Route):
    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards
        with tf.device(shards[0].host):
            self._prefix = tf.placeholder(tf.string, [], "prefix")
            self._chosen = tf.placeholder(tf.int32, [], "shard")
            # One signature serves all shards: a SaveV2 whose prefix is switched off is skipped.
            self._saves = [
                save_op(s, tf.raw_ops.Switch(data=self._prefix, pred=tf.equal(self._chosen, n))[1])
                for n, s in enumerate(shards)
            ]

    def fill(self, draft: Draft, capture: Capture) -> None:
        draft.reserve(sum(map(capture.size_of, self._shards)))
        # Or, in a new session, the first two writes would each make the same pass over the graph.
        self._write(capture, _NO_SHARD, "")
        write_shards(self._shards, functools.partial(self._add, draft, capture), _SHARDS_AT_ONCE)

    def _add(self, draft: Draft, capture: Capture, shard: Shard) -> None:
        prefix = draft.save.folder / f"writing{shard.number}"
        path = draft.shard_path(shard.number)
        with capture.working_on(shard, path):
            self._write(capture, shard.number, str(prefix))
            draft.disk.rename(prefix.with_suffix(f".{names.data_suffix(0, 1)}"), path)
            index_path = prefix.with_suffix(f".{names.INDEX}")
            index = parse_index(index_path.read_bytes())
            draft.disk.remove(index_path)
            draft.add_shard(shard.number, index)
        capture.note_progress()

    def _write(self, capture: Capture, number: int, prefix: str) -> None:
        feeds = {self._prefix: prefix, self._chosen: number}
        try:
            capture.run(self._saves, feeds, options=_IN_THIS_THREAD)
        except tf.errors.CancelledError as error:
            raise SnapshotLost("its session was closed") from error
        except tf.errors.OpError as error:
            if any(os.strerror(code) in error.message for code in (errno.ENOSPC, errno.EDQUOT)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), prefix) from error
            raise CheckpointError(
                f"step {capture.step} could not be staged: {brief(error)}. Check the disk."
            ) from error
