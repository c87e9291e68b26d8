"""Starts a job for each `train()` call of a listener, or leaves the call to TensorFlow."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger, make_visible
from tfckpt_hooks.storage.location import Location, parse_location
from tfckpt_hooks.training.doubled_slash import has_doubled_slash
from tfckpt_hooks.training.fit import report_warm_starts, require_loadable
from tfckpt_hooks.training.hook import CheckpointHook
from tfckpt_hooks.training.job import TrainingJob
from tfckpt_hooks.training.obstacles import find_obstacle
from tfckpt_hooks.training.patches import global_patches, named, summaries
from tfckpt_hooks.training.patches.estimator import LISTENER, TrainCall, route_training
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.patches.readers import route_readers
from tfckpt_hooks.training.patches.teardown import guard_exit
from tfckpt_hooks.training.patches.warm_starts import WarmStartRecorder
from tfckpt_hooks.training.readers import estimator as readers
from tfckpt_hooks.training.readers.building import attempt_at
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.settings import Settings


class Trainer:
    """Holds one listener's current or last job, and its reader."""

    def __init__(self, settings: Settings) -> None:
        global_patches.install()
        guard_exit()
        route_training()
        route_readers(readers.evaluate, readers.predict, readers.export)
        self._settings = settings
        self._warm_starts = WarmStartRecorder(require_loadable)
        self.job: TrainingJob | None = None
        self.reader = PatientReader(settings, self._running_job_in)

    @property
    def hook(self) -> CheckpointHook | None:
        return self.job.hook if self.job and not self.job.finished else None

    def train(self, call: TrainCall) -> Any:
        """Makes an Estimator's `train()` call. The job starts before the graph is built."""
        if call.is_collective:
            return call.run(lambda: self._step_aside("its strategy allows no saving listener"))
        estimator = call.estimator
        location = parse_location(estimator.model_dir)
        doubled_slash = has_doubled_slash(estimator.model_dir)
        if doubled_slash:
            call.set_model_dir(str(location))
        summaries.seed_file_writer_cache(estimator.model_dir)
        if not estimator.config.is_chief:
            return call.run(lambda: None)
        job, loss = self._job_for(location), None

        def train() -> Any:
            with self._warm_starts.recording():
                return call.run(lambda: self._step_aside("it has no saver hook"))

        try:
            if job.prepare(call.max_steps, doubled_slash):
                attempt = attempt_at(train, lambda: bool(job.hook or job.finished), self.reader)
                with call.answering_from(lambda: None if job.finished else job.latest()):
                    loss = job.keep_trying(attempt)
        except BaseException:
            job.finish(failed=True)
            raise
        job.finish(failed=False)
        return loss

    def begin(self, listener: object) -> None:
        """Takes over the MonitoredSession that is calling `listener.begin`."""
        loop = TrainingLoop(listener)
        if len(named(loop.listeners, LISTENER)) > 1:
            raise SettingError("The saver hook has two StagedCheckpointListeners. Pass only one.")
        if isinstance(loop.creator, tf.train.WorkerSessionCreator):
            summaries.silence(loop)
            return
        obstacle = functools.lru_cache(None)(lambda: find_obstacle(loop))

        def open_session(create: Callable[[], Any]) -> Any:
            if self.job and not self.job.hook and not self.job.latest()[0]:  # It is no resume.
                report_warm_starts(self._warm_starts, self._settings.on_mismatch)
            if obstacle() is None:
                return self._job_for(parse_location(loop.save_dir)).open_session(loop, create)
            self._step_aside(str(obstacle()))
            return create()

        def close_session(close: Callable[[], None], failed: bool) -> None:
            if self.job and obstacle() is None:
                self.job.close_session(close, failed)
            else:
                close()

        loop.intercept(open_session, close_session)

    def _step_aside(self, reason: str) -> None:
        make_visible()
        logger.warning(
            "This job saves and restores the stock way, with no protection from outages: %s.",
            reason,
        )
        if self.job:
            self.job.finish(failed=False)

    def _job_for(self, location: Location) -> TrainingJob:
        if self.job is None or self.job.finished:
            self.job = TrainingJob(location, self._settings)
        elif self.job.location != location:
            raise CheckpointError(
                f"This listener is saving to {self.job.location}, and the saver hook to "
                f"{location}. Give each run a listener of its own, and the hook its model_dir."
            )
        return self.job

    def _running_job_in(self, location: Location) -> TrainingJob | None:
        job = self.job
        return job if job and not job.finished and job.location == location else None
