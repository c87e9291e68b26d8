"""CheckpointInputPipelineHook, which keeps a Saver and a saver hook of its own."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from tfckpt_hooks.training.patches import named, overriding


class InputHook:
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

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """It then neither saves nor restores."""
        with contextlib.ExitStack() as stack:
            for method in ("before_run", "after_run", "end"):
                stack.enter_context(overriding(self._hook, method, lambda *args: None))
            yield
