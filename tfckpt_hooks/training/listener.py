"""The saving listener. Importing this does not load TensorFlow; making a listener does."""

from __future__ import annotations

import functools
import math
import os
from typing import TYPE_CHECKING, Any, Callable

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import CheckpointEvent, CheckpointStatus
from tfckpt_hooks.policy import units
from tfckpt_hooks.policy.pacing import RateLimit, require_progress
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.stage.stage import parse_staging_dir
from tfckpt_hooks.storage.location import Location, parse_location
from tfckpt_hooks.training.patches.versions import listener_base
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.routes.choice import ROUTES
from tfckpt_hooks.training.settings import Settings

if TYPE_CHECKING:
    from tfckpt_hooks.training.hook import CheckpointHook
    from tfckpt_hooks.training.job import TrainingJob
    from tfckpt_hooks.training.patches.loop import TrainingLoop


class StagedCheckpointListener:
    """Takes over the save: snapshots, stages on local disk, uploads, and commits.

    Pass it to `train(saving_listeners=[...])`, or better, to `attach`. Sizes and times are numbers
    (bytes, seconds) or text such as "200MiB" and "15m".

    Args:
        staging_dir: Where checkpoints wait for the bucket; by default ~/.local/state/tfckpt-hooks.
        route: "auto", "local", "gather" or "direct": how bytes leave the snapshot.
        snapshot: False saves the memory of a copy, and pauses training for the staging.
        max_staged_bytes: The most that the stage may hold; by default a tenth of the disk is left.
        when_full: "wait" pauses training; "drop_oldest" gives up unsent checkpoints.
        shutdown_grace: The time from SIGTERM to exit, and how long a failed `train()` waits for
            an upload that makes no progress.
        retire_grace: How long a checkpoint stays readable after it has left the state file.
        user_project: The project that pays for a requester-pays bucket.
        save_graph: False leaves out `.meta`, `graph.pbtxt` and TensorBoard's graph.
        on_event: Called with each CheckpointEvent, in order, on a thread of its own.
        retry: A RetryPolicy.
        rate: A RateLimit.
        max_loop_time: Shortens a TPU's loops to this time, so that SIGTERM finds the end of one.
            "auto" is about 5 s, or more where that would cost over 1%. None leaves them alone.
        after_save: What another listener's `after_save` waits for: "committed" or "snapshot".
        on_nonfinite: For weights that have become NaN or infinite: "stop" or "commit".
        save_every: Also commits a checkpoint this often, and keeps it until the next. "auto" is 10
            minutes, unless that would call your own saving listeners. None turns it off.
        retention: A Retention.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        plain: type = cls
        return object.__new__(_as_tensorflow_listener(plain))

    def __init__(
        self,
        *,
        staging_dir: str | os.PathLike[str] | None = None,
        route: str = "auto",
        snapshot: bool = True,
        max_staged_bytes: int | str | None = None,
        when_full: str = "wait",
        shutdown_grace: float | str = 25,
        retire_grace: float | str = 600,
        user_project: str | None = None,
        save_graph: bool = True,
        on_event: Callable[[CheckpointEvent], object] | None = None,
        retry: RetryPolicy | None = None,
        rate: RateLimit | None = None,
        max_loop_time: float | str | None = "auto",
        after_save: str = "committed",
        on_nonfinite: str = "stop",
        save_every: float | str | None = "auto",
        retention: Retention | None = None,
    ) -> None:
        _require(user_project, "user_project", isinstance(user_project, str), "a project id")
        _require(on_event, "on_event", callable(on_event), "a function of one event")
        _require(retry, "retry", isinstance(retry, RetryPolicy), "a RetryPolicy(...)")
        _require(rate, "rate", isinstance(rate, RateLimit), "a RateLimit(...)")
        _require(retention, "retention", isinstance(retention, Retention), "a Retention(...)")
        if max_staged_bytes is not None:
            max_staged_bytes = units.parse_size(max_staged_bytes, "max_staged_bytes")
        retry, rate = retry or RetryPolicy(), rate or RateLimit()
        require_progress(rate, retry.deadline)
        self._settings = Settings(
            route=units.parse_choice(route, "route", ROUTES),
            snapshot=units.parse_flag(snapshot, "snapshot"),
            shutdown_grace=units.parse_seconds(shutdown_grace, "shutdown_grace", zero=True),
            save_graph=units.parse_flag(save_graph, "save_graph"),
            after_save=units.parse_choice(after_save, "after_save", ("committed", "snapshot")),
            max_loop_time=units.parse_seconds_or_auto(max_loop_time, "max_loop_time"),
            staging_dir=parse_staging_dir(staging_dir),
            retry=retry,
            rate=rate,
            max_staged_bytes=max_staged_bytes,
            when_full=units.parse_choice(when_full, "when_full", ("wait", "drop_oldest")),
            retire_grace=units.parse_seconds(retire_grace, "retire_grace", zero=True),
            user_project=user_project,
            on_event=on_event,
            on_nonfinite=units.parse_choice(on_nonfinite, "on_nonfinite", ("stop", "commit")),
            save_every=units.parse_seconds_or_auto(save_every, "save_every"),
            retention=retention or Retention(),
        )
        self._job: TrainingJob | None = None
        self._reader = PatientReader(self._settings, self._job_in)
        _route_training()

    def status(self) -> CheckpointStatus:
        """How far the saves have come. Safe from any thread, during or after `train()`."""
        return self._job.status() if self._job else CheckpointStatus()

    def wait(self, timeout: float | str | None = None) -> bool:
        """Blocks until every step saved so far is committed.

        Returns:
            False if the time ran out, or if the last snapshot was lost before it was staged.

        Raises:
            CheckpointError: The writer has given up.
        """
        limit = math.inf if timeout is None else units.parse_seconds(timeout, "timeout", zero=True)
        return self._job.wait(limit) if self._job else True

    def request_save(self) -> None:
        """Saves at the next step boundary. Safe from any thread. Only `train()` heeds it."""
        if self._job:
            self._job.request_save()

    # What follows is called by TensorFlow.

    def begin(self) -> None:
        from tfckpt_hooks.training.patches import summaries
        from tfckpt_hooks.training.patches.loop import TrainingLoop

        loop = TrainingLoop(self)
        _require_plain_loop(loop)
        if loop.is_chief:
            loop.intercept(functools.partial(self._open_session, loop), self._close_session)
        else:
            self._job = None
            summaries.silence(loop)

    def before_save(self, session: Any, global_step_value: int) -> None:
        if self._hook:
            self._hook.before_save(session, global_step_value)

    def after_save(self, session: Any, global_step_value: int) -> None:
        if self._hook:
            self._hook.after_save()

    def end(self, session: Any, global_step_value: int) -> None:
        if self._hook:
            self._hook.after_last_save(session, global_step_value)

    @property
    def _hook(self) -> CheckpointHook | None:
        return self._job.hook if self._job else None

    @property
    def _is_training(self) -> bool:
        return self._job is not None and not self._job.finished

    def _job_for(self, location: Location) -> TrainingJob:
        from tfckpt_hooks.training.job import TrainingJob

        if self._job is None or self._job.finished:
            self._job = TrainingJob(location, self._settings)
        elif self._job.location != location:
            raise CheckpointError(
                f"This listener is saving to {self._job.location}, and the saver hook to "
                f"{location}. Give each run a listener of its own, and the hook its model_dir."
            )
        return self._job

    def _job_in(self, location: Location) -> TrainingJob | None:
        return (
            self._job
            if self._job and self._is_training and self._job.location == location
            else None
        )

    def _open_session(self, loop: TrainingLoop, create: Callable[[], Any]) -> Any:
        return self._job_for(parse_location(loop.save_dir)).open_session(loop, create)

    def _close_session(self, close: Callable[[], None], failed: bool) -> None:
        assert self._job is not None
        self._job.close_session(close, failed)


@functools.lru_cache(maxsize=None)
def _as_tensorflow_listener(cls: type) -> type:
    """Estimator checks a listener's type, but gin must know this class before TensorFlow loads."""
    base = listener_base()
    if issubclass(cls, base):
        return cls
    return type(cls.__name__, (cls, base), {"__module__": cls.__module__, "__doc__": cls.__doc__})


def _route_training() -> None:
    from tfckpt_hooks.training.attach import train_model
    from tfckpt_hooks.training.patches.estimator import route_training

    route_training(train_model)


def _require(value: object, setting: str, valid: bool, wanted: str) -> None:
    if value is not None and not valid:
        raise SettingError(f"{setting} must be {wanted} or None, not {value!r}.")


def _require_plain_loop(loop: TrainingLoop) -> None:
    if sum(isinstance(other, StagedCheckpointListener) for other in loop.listeners) > 1:
        raise SettingError("The saver hook has two StagedCheckpointListeners. Pass only one.")
    if "Async" in type(loop.saver_hook).__name__:
        raise SettingError(
            f"{type(loop.saver_hook).__name__} saves while training changes the variables. Use a "
            "plain CheckpointSaverHook: the listener does the work in the background."
        )
    if loop.restore_dir and parse_location(loop.restore_dir) != parse_location(loop.save_dir):
        raise SettingError(
            f"The saver hook saves to {loop.save_dir}, but training restores from "
            f"{loop.restore_dir}. Give the first CheckpointSaverHook the model_dir."
        )
