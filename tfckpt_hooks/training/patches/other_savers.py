"""The job's other Savers and saving listeners, which expect every save to be on disk at once."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

from tfckpt_hooks.formats import names
from tfckpt_hooks.training.patches import named, running_calls
from tfckpt_hooks.training.patches.global_patches import handling
from tfckpt_hooks.training.patches.loop import TrainingLoop

# TensorFlow's does nothing, mesh's only logs, and train_and_evaluate's has a gate of its own.
_HARMLESS = (
    "CheckpointSaverListener",
    "MtfCheckpointSaverListener",
    "_NewCheckpointListenerForEvaluate",
)
_UPDATE_PARAMETERS = ("save_dir", "path", "all_paths", "latest_filename")


def acts(listener: Any, method: str) -> bool:
    """Tells whether that method of a saving listener does anything that concerns us."""
    owner = next((cls for cls in type(listener).__mro__ if method in vars(cls)), None)
    own = method in getattr(listener, "__dict__", ())
    return own or owner is None or not (_is_stock(owner) and owner.__name__ in _HARMLESS)


def overriding_class(saver_hook: Any) -> list[str]:
    """Names the subclasses that may read each checkpoint as soon as they have saved it."""
    own = [cls for cls in type(saver_hook).__mro__ if not _is_stock(cls)]
    return [cls.__name__ for cls in own if {"_save", "after_run"} & set(vars(cls))]


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("tensorflow", "mesh_tensorflow"))


def listeners_of_calling_hook() -> list[Any] | None:
    """Returns None unless it is one of TensorFlow's hooks that has called the Saver."""
    for call in running_calls("CheckpointSaverHook", "_save"):
        return list(call["self"]._listeners)
    return [] if any(running_calls("GracefulShutdownHook", "after_run")) else None


def around_the_state_file(
    is_ours: Callable[[str], bool],
    before_use: Callable[[], None],
    around: Callable[[Callable[[], None]], None],
) -> contextlib.AbstractContextManager[None]:
    """Has TensorFlow rewrite the state file of a folder that `is_ours` by `around(stock)`."""

    def name(stock: Any, save_dir: Any, latest_filename: str | None) -> Any:
        if latest_filename in (None, names.STATE) and is_ours(save_dir):
            before_use()
        return stock(save_dir, latest_filename)

    def update(stock: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(_UPDATE_PARAMETERS, args)), **kwargs}
        if given.get("latest_filename") in (None, names.STATE) and is_ours(given["save_dir"]):
            around(lambda: stock(*args, **kwargs))
        else:
            stock(*args, **kwargs)

    return handling(
        on_any_thread=True, update_checkpoint_state_internal=update, _GetCheckpointFilename=name
    )


class InputHook:
    """CheckpointInputPipelineHook, which keeps a Saver and a saver hook of its own."""

    def __init__(self, hook: Any) -> None:
        inner = hook._checkpoint_saver_hook
        self._hook = hook
        self.saver = inner._get_saver()
        self.restore = self.saver.restore
        self.folder: str = os.fspath(inner._checkpoint_dir)
        self.basename: str = os.path.basename(inner._save_path)
        self.state_name: str = hook._latest_filename

    @staticmethod
    def among(hooks: list[Any]) -> list[InputHook]:
        return [InputHook(hook) for hook in named(hooks, "CheckpointInputPipelineHook")]

    def silence(self, loop: TrainingLoop) -> None:
        """Has the hook neither save nor restore."""
        for method in ("before_run", "after_run", "end"):
            loop.override(self._hook, method, lambda *args: None)
