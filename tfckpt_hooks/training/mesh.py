"""Attaches the listener to every estimator that mesh makes.

A gin file can run code only by an import, so this module alone acts as it is imported.
Binding `run.train_model_fn` would be the obvious way in, but `MtfModel` and `--use_model_api`
ignore it. Every entry point does call `get_estimator`.
"""

from __future__ import annotations

from typing import Any

from mesh_tensorflow.transformer import utils

from tfckpt_hooks.training.attach import attach
from tfckpt_hooks.training.listener import StagedCheckpointListener
from tfckpt_hooks.training.patches.gin import configurable
from tfckpt_hooks.training.patches.global_patches import handle_always, install_in_mesh
from tfckpt_hooks.training.patches.t5 import route_helpers


@configurable
def staged_gcs(enabled: bool = False) -> bool:
    """Tells whether gin has turned us on. The import cannot tell, since it cannot be undone."""
    return enabled


def _get_estimator(stock: Any, *args: Any, **kwargs: Any) -> Any:
    estimator = stock(*args, **kwargs)
    if staged_gcs():
        attach(estimator)
    return estimator


install_in_mesh(utils)
handle_always(get_estimator=_get_estimator)
route_helpers(lambda: StagedCheckpointListener() if staged_gcs() else None)
