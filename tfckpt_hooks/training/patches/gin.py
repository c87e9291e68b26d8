"""Our names in gin: registering them, and keeping them out of `operative_config.gin`."""

from __future__ import annotations

import re
from typing import Any, TypeVar

T = TypeVar("T")

_MODULE = "tfckpt_hooks"
_IMPORT = re.compile(rf"^(import|from) {_MODULE}\b.*\n", re.MULTILINE)
_registered: list[str] = []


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
    _registered.append(getattr(target, "__name__", ""))
    return configured


def without_our_settings(operative_config: str) -> str:
    """Removes our bindings, since eval and export may parse the file without this package."""
    section = rf"^# Parameters for (.*/)?({_MODULE}\.)?({'|'.join(_registered)}):\n(.+\n?)*\n?"
    return re.sub(section, "", _IMPORT.sub("", operative_config), flags=re.MULTILINE)
