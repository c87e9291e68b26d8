"""What a listener cannot do: act before `train()` looks at the bucket."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.log import logger
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.storage.store import TransientError
from tfckpt_hooks.training.doubled_slash import clear_doubled_slash, has_doubled_slash
from tfckpt_hooks.training.listener import StagedCheckpointListener

if TYPE_CHECKING:
    from tfckpt_hooks.publish.publisher import Publisher
    from tfckpt_hooks.training.engagement import Engagement

_STOCK_TRAIN = "_tfckpt_stock_train"


def attach(
    estimator: Any, listener: StagedCheckpointListener | None = None
) -> StagedCheckpointListener:
    """Makes every `estimator.train()` save through `listener`, and returns the listener.

    Staged steps are then committed, and an outage waited out, before `max_steps` and
    `skip_seen_data` are judged. Nothing else that the estimator does is changed.
    """
    if not all(hasattr(estimator, name) for name in ("train", "model_dir", "config")):
        raise SettingError(f"attach needs an Estimator or TPUEstimator, not {estimator!r}.")
    attached = StagedCheckpointListener() if listener is None else listener
    if not isinstance(attached, StagedCheckpointListener):
        raise SettingError(f"listener must be a StagedCheckpointListener(...), not {listener!r}.")
    stock_train = vars(estimator).setdefault(_STOCK_TRAIN, estimator.train)

    @functools.wraps(stock_train)
    def train(
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        listeners = list(saving_listeners or [])
        ours = next((one for one in listeners if isinstance(one, StagedCheckpointListener)), None)
        if ours is None:
            listeners.append(attached)
        stock = functools.partial(
            stock_train,
            input_fn=input_fn,
            hooks=hooks,
            steps=steps,
            max_steps=max_steps,
            saving_listeners=listeners,
        )
        return _train(estimator, ours or attached, stock, None if steps else max_steps)

    estimator.train = train
    return attached


def _train(
    estimator: Any,
    listener: StagedCheckpointListener,
    stock_train: Callable[[], Any],
    max_steps: int | None,
) -> Any:
    from tfckpt_hooks.training import internals, summaries

    location = parse_location(estimator.model_dir)
    doubled_slash = has_doubled_slash(estimator.model_dir)
    if doubled_slash:
        internals.set_model_dir(estimator, str(location))
    # Or the first hook to begin would open an event file in the bucket, and fail if it is down.
    logdir = estimator.model_dir
    internals.seed_file_writer_cache(logdir, summaries.IdleEventWriter(os.fspath(logdir)))
    if not estimator.config.is_chief:
        return stock_train()
    engagement = listener._engage(location)
    try:
        step = engagement.recover().step
        if doubled_slash:
            clear_doubled_slash(engagement.writer)
        if step is not None and max_steps is not None and 0 < max_steps <= step:
            logger.info("Nothing to train: step %d is committed; max_steps is %d.", step, max_steps)
        else:
            with _answering_from(engagement.writer.publisher, estimator):
                _train_despite_outages(engagement, estimator, stock_train)
    except BaseException:
        engagement.finish(failed=True)
        raise
    engagement.finish(failed=False)
    return estimator


def _train_despite_outages(
    engagement: Engagement, estimator: Any, stock_train: Callable[[], Any]
) -> None:
    """Building the graph may read the bucket, as for a vocabulary, before there is a session."""
    from tfckpt_hooks.training import internals, restore
    from tfckpt_hooks.training.tf_errors import brief, may_pass

    def attempt() -> None:
        try:
            with internals.noting_errors(estimator) as swallowed:
                stock_train()
            if swallowed and not engagement.takeover:
                raise swallowed[0]
        except Exception as error:
            if engagement.takeover or engagement.finished or not may_pass(error):
                raise
            raise TransientError(f"cannot build the graph: {brief(error)}") from error

    restore.keep_trying(engagement.writer, attempt)


@contextlib.contextmanager
def _answering_from(publisher: Publisher, estimator: Any) -> Iterator[None]:
    """For `max_steps` and `skip_seen_data`: in an outage TensorFlow would say "no checkpoint"."""
    from tfckpt_hooks.training.internals import answering_start_step, overriding

    stock_value = estimator.get_variable_value

    def get_variable_value(name: str) -> Any:
        step = publisher.committed_step
        return step if name == "global_step" and step is not None else stock_value(name)

    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(estimator, "get_variable_value", get_variable_value))
        stack.enter_context(
            overriding(estimator, "latest_checkpoint", lambda: publisher.latest_path)
        )
        if publisher.latest_path == publisher.committed_path:  # Not seeded from elsewhere.
            start_step = publisher.committed_step or 0
            stack.enter_context(answering_start_step(estimator.model_dir, start_step))
        yield
