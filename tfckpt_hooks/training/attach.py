"""Gives an Estimator a listener for all its calls."""

from __future__ import annotations

from typing import Any

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.training.listener import StagedCheckpointListener


def attach(
    estimator: Any, listener: StagedCheckpointListener | None = None
) -> StagedCheckpointListener:
    """Makes every `estimator.train()` save through `listener`, and returns the listener.

    `evaluate`, `predict` and export then wait out an outage too.
    """
    if not all(hasattr(estimator, name) for name in ("train", "model_dir", "config")):
        raise SettingError(f"attach needs an Estimator or TPUEstimator, not {estimator!r}.")
    attached = StagedCheckpointListener() if listener is None else listener
    if not isinstance(attached, StagedCheckpointListener):
        raise SettingError(f"listener must be a StagedCheckpointListener(...), not {listener!r}.")
    from tfckpt_hooks.training.patches.estimator import mark_attached

    mark_attached(estimator, attached)
    return attached
