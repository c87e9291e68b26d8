"""Our names in gin: registering them, and keeping them out of `operative_config.gin`."""

from __future__ import annotations

import re
from typing import Any, TypeVar

T = TypeVar("T")

_MODULE = "tfckpt_hooks"
_NAMES = "StagedCheckpointListener|RetryPolicy|RateLimit|staged_gcs"
_IMPORT = re.compile(rf"^(import|from) {_MODULE}\b.*\n", re.MULTILINE)
_SECTION = re.compile(
    rf"^# Parameters for (.*/)?({_MODULE}\.)?({_NAMES}):\n(.+\n?)*\n?", re.MULTILINE
)


def configurable(target: T) -> T:
    """Makes bindings apply to `target`. A class is changed in place. Without gin, does nothing."""
    try:
        import gin
    except ImportError:
        return target
    if not hasattr(gin, "configurable"):  # A folder of config files, such as ours, named gin.
        return target
    with gin.unlock_config():
        decorate: Any = gin.configurable(module=_MODULE)
        configured: T = decorate(target)
    return configured


def without_our_settings(operative_config: str) -> str:
    """Eval, export and fine-tuning parse that file, maybe where this package is not installed."""
    return _SECTION.sub("", _IMPORT.sub("", operative_config))
