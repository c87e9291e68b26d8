"""The set-ups whose saves we cannot take over, and leave to TensorFlow."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.routes.choice import is_remote
from tfckpt_hooks.training.snapshot.plan import saved_tensors


def find_obstacle(loop: TrainingLoop) -> str | None:
    """Returns what is in the way, with its remedy, or None. Call once the graph is complete."""
    if not isinstance(loop.creator, tf.train.ChiefSessionCreator):
        return f"its sessions come from a {type(loop.creator).__name__}"
    if "Async" in type(loop.saver_hook).__name__:
        return (
            f"{type(loop.saver_hook).__name__} saves while training changes the variables. Use a "
            "plain CheckpointSaverHook: the listener does the work in the background"
        )
    if loop.restore_dir and parse_location(loop.restore_dir) != parse_location(loop.save_dir):
        return (
            f"the saver hook saves to {loop.save_dir}, but training restores from "
            f"{loop.restore_dir}. Give the first CheckpointSaverHook the model_dir"
        )
    saver, ours = loop.build_saver(), (parse_location(loop.save_dir), loop.basename)
    if any((parse_location(folder), name) == ours for folder, name in loop.other_prefixes(saver)):
        return (
            f"two CheckpointSaverHooks with different Savers both write {loop.basename}. Give one "
            "another checkpoint_basename or folder"
        )
    try:
        saved = saved_tensors(saver)
    except CheckpointError as error:
        return str(error).rstrip(".")
    if is_remote(loop.target) and any(item.dtype == tf.variant for item in saved):
        return "its Saver holds an iterator on a worker. Save that by CheckpointInputPipelineHook"
    return None
