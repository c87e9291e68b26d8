"""The ways to save, each as a saver hook that saves when it is told to."""

from __future__ import annotations

import logging
import re
import time
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu.async_checkpoint import AsyncCheckpointSaverHook

from benchmarks.children.probes import SetUpTimer
from benchmarks.harness import MODEL_DIR, ROOT, Row
from benchmarks.job import Job
from tfckpt_hooks import RateLimit, StagedCheckpointListener


class SaveFailed(Exception):
    """Not a TensorFlow error, on which the session would start again without a word."""


class _Trigger(tf.train.SecondOrStepTimer):
    due = False

    def should_trigger_for_step(self, step: int) -> bool:
        return self.due

    def update_last_triggered_step(self, step: int) -> tuple[None, None]:
        self.due = False
        return None, None


class Stock:
    hook_class = tf.train.CheckpointSaverHook
    sharded = True
    warms_up = False  # The stock Saver keeps nothing from one save that helps the next.
    save_dir = MODEL_DIR

    def __init__(self, job: Job, work: Path) -> None:
        self.saver = tf.train.Saver(sharded=self.sharded, max_to_keep=None)
        self.hook = self.hook_class(
            self.save_dir, save_steps=1, saver=self.saver, listeners=self.listeners()
        )
        self.trigger = self.hook._timer = _Trigger(every_steps=1)
        self._hook_save, self.hook._save = self.hook._save, self._save
        self.spans: dict[str, tuple[float, float]] = {}
        self.step = 0
        self.warms_up &= not job.cold
        self.mesh_copies = [0.0]

    def listeners(self) -> list[Any]:
        return []

    def after_pause(self) -> None:
        pass

    def is_busy(self) -> bool:
        return False

    def details(self) -> Row:
        return {}

    def _save(self, session: Any, step: int) -> None:
        if step == 0 and not self.warms_up:
            return
        self.step, started = int(step), time.time()
        try:
            self._hook_save(session, step)
        except tf.errors.OpError as error:
            raise SaveFailed(f"the save raised {type(error).__name__}") from error
        finally:
            self.spans["paused"] = started, time.time()
        self.after_pause()


class Unsharded(Stock):
    sharded = False


class Async(Stock):
    hook_class = AsyncCheckpointSaverHook

    def is_busy(self) -> bool:
        threads = self.hook._save_thread, self.hook._write_graph_thread
        return any(thread and thread.is_alive() for thread in threads)


class Ours(Stock):
    warms_up = True

    def __init__(self, job: Job, work: Path) -> None:
        self._settled = -1
        self._fallbacks = 0
        self._set_up = SetUpTimer()
        self._listener = StagedCheckpointListener(
            staging_dir=work / "stage",
            route=job.route,
            on_nonfinite=job.on_nonfinite,
            rate=_large_pod_rate() if job.large_pod else None,
            on_event=self._note,
        )
        logging.getLogger("tfckpt_hooks").addFilter(self._count_fallbacks)
        super().__init__(job, work)

    def listeners(self) -> list[Any]:
        return [self._listener]

    def is_busy(self) -> bool:
        return self._settled < self.step and (self.step > 0 or self.warms_up)

    def details(self) -> Row:
        return {**self._set_up.read(), "fallback_shards": self._fallbacks}

    def _note(self, event: Any) -> None:
        if event.kind == "staged" and event.step == self.step:
            self.spans["staging"] = event.time - event.seconds, event.time
        elif event.kind in ("committed", "lost", "failed") and event.step in (None, self.step):
            self._settled = self.step

    def _count_fallbacks(self, record: logging.LogRecord) -> bool:
        shards = record.getMessage().partition("Gathering to the stage:")[2]
        self._fallbacks += len(re.findall(r"shard \d+", shards))
        return True


def _large_pod_rate() -> RateLimit:
    text = (ROOT / "gin/large_pod.gin").read_text()
    bindings = re.findall(r"^RateLimit\.(\w+) = (\d+)$", text, re.MULTILINE)
    return RateLimit(**{name: int(value) for name, value in bindings})
