"""Which way bytes leave the snapshot."""

from __future__ import annotations

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy.units import MIB, format_size

ROUTES = ("auto", "local", "gather", "direct")
_DIRECT_ABOVE = 256 * MIB


def is_remote(target: str) -> bool:
    """Judged by the session's target, since a remote variable's `device` can be empty."""
    return target not in ("", "local")


def choose_route(asked: str, target: str, size: int, to_bucket: bool) -> tuple[str, str]:
    """Returns the route, and the reason for it."""
    if asked == "local" and is_remote(target):
        raise SettingError(
            f'route="local" cannot work: the variables live on workers behind {target}, which do '
            'not see staging_dir. Use route="auto".'
        )
    if asked == "direct" and not to_bucket:
        raise SettingError('route="direct" needs a gs:// model_dir. Use route="auto".')
    if asked != "auto":
        return asked, "as set"
    if not is_remote(target):
        return "local", "the variables live in this process"
    state = f"{format_size(size)} of state lives on remote workers"
    if size <= _DIRECT_ABOVE:
        return "gather", f"{state}, little enough to fetch"
    if not to_bucket:
        return "gather", f"{state}, which may not see model_dir"
    return "direct", f"{state}, too much to pass through this client"
