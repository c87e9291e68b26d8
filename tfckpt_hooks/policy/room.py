"""How much more the stage may hold."""

from __future__ import annotations

_SHARE_LEFT_FREE = 0.1


def room_left(max_staged_bytes: int | None, staged: int, disk_free: int, disk_total: int) -> int:
    if max_staged_bytes is None:
        return disk_free - int(disk_total * _SHARE_LEFT_FREE)
    return min(max_staged_bytes - staged, disk_free)
