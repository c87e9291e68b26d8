"""The job's other Savers and saving listeners, which expect every save to be on disk at once."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.formats import names
from tfckpt_hooks.training.patches import overriding

# TensorFlow's does nothing, mesh's only logs, and train_and_evaluate's has a gate of its own.
_HARMLESS = (
    "CheckpointSaverListener",
    "MtfCheckpointSaverListener",
    "_NewCheckpointListenerForEvaluate",
)


def acts_after_save(listener: Any) -> bool:
    owner = next((cls for cls in type(listener).__mro__ if "after_save" in vars(cls)), None)
    own = "after_save" in getattr(listener, "__dict__", ())
    return own or owner is None or owner.__name__ not in _HARMLESS


def listeners_of_calling_hook() -> list[Any] | None:
    """None unless a CheckpointSaverHook is what has called the Saver."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "_save" else None
        if isinstance(caller, tf.train.CheckpointSaverHook):
            return list(caller._listeners)
    return None


def prefixes_of_other_savers(hooks: list[Any], saver: Any) -> list[str]:
    return [
        os.fspath(hook._save_path)
        for hook in hooks
        if isinstance(hook, tf.train.CheckpointSaverHook) and hook._get_saver() is not saver
    ]


def around_state_file_updates(
    is_ours: Callable[[str], bool], around: Callable[[Callable[[], None]], None]
) -> contextlib.AbstractContextManager[None]:
    """Has TensorFlow rewrite the state file of a folder that `is_ours` by `around(stock)`."""
    module: Any = inspect.getmodule(tf.train.latest_checkpoint)
    stock = module.update_checkpoint_state_internal

    def update(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if given.get("latest_filename") in (None, names.STATE) and is_ours(given["save_dir"]):
            around(lambda: stock(*args, **kwargs))
        else:
            stock(*args, **kwargs)

    return overriding(module, "update_checkpoint_state_internal", update)
