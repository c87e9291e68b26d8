"""The saving listener. Importing this does not load TensorFlow; making a listener does."""

from __future__ import annotations

import functools
import math
import os
from typing import Any, Callable

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.events import CheckpointEvent, CheckpointStatus
from tfckpt_hooks.policy import units
from tfckpt_hooks.policy.pacing import RateLimit, require_progress
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.thresholds import DEFAULT
from tfckpt_hooks.stage.stage import parse_staging_dir
from tfckpt_hooks.training.patches.versions import listener_base
from tfckpt_hooks.training.routes.choice import ROUTES
from tfckpt_hooks.training.settings import Settings


class StagedCheckpointListener:
    """Takes over the save: snapshots, stages on local disk, uploads, and commits.

    Pass it to `train(saving_listeners=[...])`, or to `attach`. Sizes and times are numbers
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
        retention: A Retention. Without one, the run's last job's holds.
        on_mismatch: For a warm start that is plainly a mistake: "stop" or "warn".
    """

    _thresholds = DEFAULT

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
        on_mismatch: str = "stop",
    ) -> None:
        _require(user_project, "user_project", isinstance(user_project, str), "a project id")
        _require(on_event, "on_event", callable(on_event), "a function of one event")
        _require(retry, "retry", isinstance(retry, RetryPolicy), "a RetryPolicy(...)")
        _require(rate, "rate", isinstance(rate, RateLimit), "a RateLimit(...)")
        _require(retention, "retention", isinstance(retention, Retention), "a Retention(...)")
        if max_staged_bytes is not None:
            max_staged_bytes = units.parse_size(max_staged_bytes, "max_staged_bytes")
        retry, rate = retry or RetryPolicy(), rate or RateLimit()
        bound = retention or Retention()  # With whatever gin binds.
        require_progress(rate, retry.deadline)
        settings = Settings(
            route=units.parse_choice(route, "route", ROUTES),
            snapshot=units.parse_flag(snapshot, "snapshot"),
            shutdown_grace=units.parse_seconds(shutdown_grace, "shutdown_grace", zero=True),
            save_graph=units.parse_flag(save_graph, "save_graph"),
            after_save=units.parse_choice(after_save, "after_save", ("committed", "snapshot")),
            max_loop_time=units.parse_seconds_or_auto(max_loop_time, "max_loop_time"),
            staging_dir=parse_staging_dir(staging_dir),
            thresholds=self._thresholds,
            retry=retry,
            rate=rate,
            max_staged_bytes=max_staged_bytes,
            when_full=units.parse_choice(when_full, "when_full", ("wait", "drop_oldest")),
            retire_grace=units.parse_seconds(retire_grace, "retire_grace", zero=True),
            user_project=user_project,
            on_event=on_event,
            on_nonfinite=units.parse_choice(on_nonfinite, "on_nonfinite", ("stop", "commit")),
            on_mismatch=units.parse_choice(on_mismatch, "on_mismatch", ("stop", "warn")),
            save_every=units.parse_seconds_or_auto(save_every, "save_every"),
            retention=retention or (bound if bound.keep_every_steps or bound.metric else None),
        )
        from tfckpt_hooks.training.trainer import Trainer  # It imports TensorFlow.

        self._trainer = Trainer(settings)

    def status(self) -> CheckpointStatus:
        """Returns how far the saves have come. Safe from any thread, during or after `train()`."""
        job = self._trainer.job
        return job.status() if job else CheckpointStatus()

    def wait(self, timeout: float | str | None = None) -> bool:
        """Blocks until every step saved so far is committed.

        Returns:
            False if the time ran out, or if the last snapshot was lost before it was staged.

        Raises:
            CheckpointError: The writer has given up.
        """
        limit = math.inf if timeout is None else units.parse_seconds(timeout, "timeout", zero=True)
        job = self._trainer.job
        return job.wait(limit) if job else True

    def request_save(self) -> None:
        """Saves at the next step boundary. Safe from any thread. Only `train()` heeds it."""
        if self._trainer.job:
            self._trainer.job.request_save()

    # What follows is called by TensorFlow.

    def begin(self) -> None:
        self._trainer.begin(self)

    def before_save(self, session: Any, global_step_value: int) -> None:
        if self._trainer.hook:
            self._trainer.hook.before_save(session, global_step_value)

    def after_save(self, session: Any, global_step_value: int) -> None:
        if self._trainer.hook:
            self._trainer.hook.after_save()

    def end(self, session: Any, global_step_value: int) -> None:
        if self._trainer.hook:
            self._trainer.hook.after_last_save(session, global_step_value)


@functools.lru_cache(maxsize=None)
def _as_tensorflow_listener(cls: type) -> type:
    """Adds the base class that Estimator asks for. Gin must know ours before TensorFlow loads."""
    base = listener_base()
    if issubclass(cls, base):
        return cls
    return type(cls.__name__, (cls, base), {"__module__": cls.__module__, "__doc__": cls.__doc__})


def _require(value: object, setting: str, valid: bool, wanted: str) -> None:
    if value is not None and not valid:
        raise SettingError(f"{setting} must be {wanted} or None, not {value!r}.")
