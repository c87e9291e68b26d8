"""Lets the job's other listeners and Savers find `model_dir` as they would without us."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.storage.location import folder_within
from tfckpt_hooks.training.parts import JobParts
from tfckpt_hooks.training.patches import other_savers
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.restoring.attempts import read_patiently


class OtherHooks:
    def __init__(self, job: JobParts, loop: TrainingLoop) -> None:
        self._loop, self._progress, self._publisher = loop, job.progress, job.background.publisher
        self._connection, self._location = job.connection, job.connection.location
        self._wait_for_commit, self._end_trial = job.wait_for_commit, job.takeover.end_trial
        self._trainer = threading.current_thread()
        self._waits = job.settings.after_save == "committed"
        self._told = False

    def in_step(self) -> contextlib.AbstractContextManager[None]:
        """Has another Saver rewrite the state file after our earlier saves, as with stock."""
        hooks = self._loop.hooks
        if sum(isinstance(hook, tf.train.CheckpointSaverHook) for hook in hooks) > 1:
            logger.warning(
                "A second CheckpointSaverHook writes straight to its folder, so an outage there "
                "can still pause or roll back training. Turn it off, or raise "
                "GCS_RETRY_CONFIG_MAX_RETRIES where it runs."
            )
        return other_savers.around_the_state_file(
            self._is_model_dir, self.before_a_look_at_the_latest, self._update_state_file
        )

    def is_our_prefix(self, save_path: str) -> bool:
        folder, basename = os.path.split(save_path)
        return self._is_model_dir(folder) and basename == self._loop.basename

    def path_of(self, prefix: str) -> str:
        return f"{self._location}/{prefix}"

    def called_at_each_save(self) -> list[str]:
        """Returns the names of the user's code that a save out of turn would run once more."""
        listeners = (type(one).__name__ for one in self._loop.users_listeners)
        names = ("train_and_evaluate" if "ListenerForEvaluate" in n else n for n in listeners)
        return [*names, *other_savers.overriding_class(self._loop.saver_hook)]

    def prepare_for_saves(self) -> bool:
        """Tells whether the user's code may change what is saved, which rules spares out."""
        acts = (other_savers.acts(one, "before_save") for one in self._loop.users_listeners)
        return any(acts) or bool(other_savers.overriding_class(self._loop.saver_hook))

    def before_their_after_save(self) -> None:
        subclass = other_savers.overriding_class(self._loop.saver_hook)
        self._wait_for([*_acting(self._loop.other_listeners), *subclass])

    def before_a_look_at_the_latest(self) -> None:
        """Waits for the commit if a hook asks, since with stock it would find the last save."""
        if threading.current_thread() is self._trainer and self._progress.status().pending_steps:
            with contextlib.suppress(tf.errors.AbortedError):  # A loss is reported elsewhere.
                self._wait_for(["a hook that asks for the latest checkpoint"])

    def read_after_commit(self, doing: str, read: Callable[[], None]) -> None:
        if self._wait_for_commit():
            read_patiently(self._connection, doing, read)

    def is_called_by_the_user(self) -> bool:
        return other_savers.listeners_of_calling_hook() is None

    def save_the_stock_way(self, prefix: str, stock: Callable[[bool], str]) -> str:
        logger.warning(
            "Saver.save writes %s straight to model_dir, with no protection from an outage: that "
            "step is saved already, or the number is not the global step.",
            prefix,
        )
        self._end_trial()
        self._wait_for_commit()
        # TensorFlow would list this one alone in the state file.
        path = stock(self._publisher.latest_path != self.path_of(prefix))
        self._publisher.note_rewritten_files()
        return path

    def after_direct_save(self) -> None:
        """Waits for the commit, since whoever calls `Saver.save` gets a path and may read it."""
        listeners = other_savers.listeners_of_calling_hook()
        self._wait_for(["the caller of Saver.save"] if listeners is None else _acting(listeners))

    def _wait_for(self, readers: list[str]) -> None:
        if not (readers and self._waits):
            return
        if not self._told:
            self._told = True
            logger.warning(
                "Training waits for each commit, since %s may read the checkpoint after a save. If "
                'it does not, set after_save="snapshot"; or move its work to on_event.',
                ", ".join(readers),
            )
        if not self._wait_for_commit():
            # As stock's save would have failed. They must not be given an older step for this one.
            raise tf.errors.AbortedError(None, None, "The checkpoint was lost before its commit.")

    def _is_model_dir(self, folder: Any) -> bool:
        return folder_within(self._location, os.fsdecode(folder) or ".") == ""

    def _update_state_file(self, update: Callable[[], None]) -> None:
        self._end_trial()
        self._wait_for_commit()
        update()
        self._publisher.note_foreign_save()


def _acting(listeners: list[Any]) -> list[str]:
    return [type(one).__name__ for one in listeners if other_savers.acts(one, "after_save")]
