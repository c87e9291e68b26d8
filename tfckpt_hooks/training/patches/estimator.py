"""Leads Estimator's `train` to our listener, before TensorFlow has looked at the bucket.

`train` itself cannot be replaced: in `estimator.train(saving_listeners=[Listener()])` it is looked
up before the first listener exists. So the patches are on what it calls.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches import named, overriding, running_calls
from tfckpt_hooks.training.patches.global_patches import handle_always

LISTENER = "StagedCheckpointListener"
_MARK = "_tfckpt_attachment"
_COLLECTIVE = (
    "CollectiveAllReduceStrategy",
    "CollectiveAllReduceStrategyV1",
    "MultiWorkerMirroredStrategy",
)


@dataclasses.dataclass
class _Attachment:
    model_dir: str
    listener: Any
    saves: bool  # False for a bare listener, which saves only where it is passed.

    def __deepcopy__(self, memo: object) -> _Attachment:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A pickled config is attached to nothing.


def mark_attached(estimator: Any, listener: object, saves: bool = True) -> None:
    """Marks its config, which `add_metrics` and the like pass on to the Estimators they make."""
    estimator._config = copy.copy(estimator._config)
    setattr(estimator._config, _MARK, _Attachment(os.fspath(estimator.model_dir), listener, saves))


def reader_of(estimator: Any) -> Any:
    """Returns the PatientReader of the listener that it is attached to, or None."""
    mark = _attachment_of(estimator)
    return mark and mark.listener._trainer.reader


def route_training() -> None:
    """Has a listener's `Trainer` make every `train()` call that it is given or attached to."""
    handle_always(_load_global_step_from_checkpoint_dir=_start_step, _train_model=_train_model)


@dataclasses.dataclass
class TrainCall:
    """One call of `train()`, from the point where TensorFlow would build the graph."""

    estimator: Any
    max_steps: int | None
    _listener: object
    _stock: Callable[[], Any]

    @property
    def is_collective(self) -> bool:
        return _is_collective(self.estimator)

    def run(self, without_saver_hook: Callable[[], None]) -> Any:
        """Trains, with our listener in the saver hook. Only `model_fn` tells if there is one."""
        config, stock = self.estimator.config, self.estimator._train_with_estimator_spec

        def train(spec: Any, worker_hooks: Any, hooks: Any, step: Any, listeners: Any) -> Any:
            every_hook = [*worker_hooks, *hooks, *spec.training_hooks, *spec.training_chief_hooks]
            is_scheduled = config.save_checkpoints_secs or config.save_checkpoints_steps
            if self.is_collective or not (is_scheduled or named(every_hook, "CheckpointSaverHook")):
                without_saver_hook()
                listeners = [other for other in listeners if other is not self._listener]
            elif self._listener not in [*listeners, *_listeners_in(every_hook)]:
                listeners = [*listeners, self._listener]
            return stock(spec, worker_hooks, hooks, step, listeners)

        with overriding(self.estimator, "_train_with_estimator_spec", train):
            return self._stock()

    @contextlib.contextmanager
    def answering_from(
        self, latest: Callable[[], tuple[str | None, int | None] | None]
    ) -> Iterator[None]:
        """Has the Estimator tell the latest path and step from `latest()`, while that knows them.

        T5's `skip_seen_data` asks for them, and in an outage TensorFlow would say "no checkpoint".
        """
        estimator = self.estimator
        stock_value, stock_latest = estimator.get_variable_value, estimator.latest_checkpoint

        def get_variable_value(name: str) -> Any:
            path, step = latest() or (None, None)
            is_known = name == "global_step" and path and step is not None
            return step if is_known else stock_value(name)

        def latest_checkpoint() -> Any:
            return (latest() or [stock_latest()])[0]

        with overriding(estimator, "get_variable_value", get_variable_value):  # noqa: SIM117
            with overriding(estimator, "latest_checkpoint", latest_checkpoint):
                yield

    def set_model_dir(self, model_dir: str) -> None:
        mark = _attachment_of(self.estimator)
        if mark:
            mark.model_dir = model_dir
        self.estimator._model_dir = self.estimator._config._model_dir = model_dir


def _start_step(stock: Any, checkpoint_dir: Any) -> Any:
    """Tells `train` that the run is at step 0, so that the job judges `max_steps` after recovery.

    TensorFlow would hold the GIL through an outage, and would believe a damaged checkpoint.
    """
    call = next(running_calls("Estimator", "train"), {})
    if call.get("max_steps") and "start_step" not in call:
        estimator = call["self"]
        is_ours = _our_listener(estimator, call["hooks"], call["saving_listeners"])
        if is_ours and estimator.config.is_chief and not _is_collective(estimator):
            return 0
    return stock(checkpoint_dir)


def _train_model(stock: Any, estimator: Any, input_fn: Any, hooks: Any, listeners: Any) -> Any:
    ours = _our_listener(estimator, hooks, listeners)
    if ours is None:
        return stock(estimator, input_fn, hooks, listeners)
    if not _attachment_of(estimator):
        mark_attached(estimator, ours, saves=False)
    max_steps = next(running_calls("Estimator", "train"), {}).get("max_steps")
    return ours._trainer.train(
        TrainCall(estimator, max_steps, ours, lambda: stock(estimator, input_fn, hooks, listeners))
    )


def _our_listener(estimator: Any, hooks: Any, listeners: Any) -> Any:
    hooks, listeners = (x if isinstance(x, (list, tuple)) else [] for x in (hooks, listeners))
    mark = _attachment_of(estimator)
    attached = mark.listener if mark and mark.saves else None
    return next(iter(named([*listeners, *_listeners_in(hooks)], LISTENER)), attached)


def _listeners_in(hooks: list[Any]) -> list[Any]:
    saver_hooks = (hook for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook))
    return [listener for hook in saver_hooks for listener in hook._listeners]


def _attachment_of(estimator: Any) -> _Attachment | None:
    mark: _Attachment | None = getattr(estimator._config, _MARK, None)
    return mark if mark and mark.model_dir == os.fspath(estimator.model_dir) else None


def _is_collective(estimator: Any) -> bool:
    """Tells whether Estimator trains it in the way that takes no saving listeners."""
    strategy = type(estimator._train_distribution).__name__
    return bool(estimator.config.cluster_spec) and strategy in _COLLECTIVE
