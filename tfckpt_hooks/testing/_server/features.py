"""What a bucket's features add: copies that stay billable, cold objects, and folders of their own.

All of this is kept in memory, so it starts afresh with the emulator.
"""

from __future__ import annotations

import time

from tfckpt_hooks.testing._server.catalog import StoredObject
from tfckpt_hooks.testing._server.replies import ApiError
from tfckpt_hooks.testing._settings import Settings

_COOLING_SECONDS = 30 * 86400
_COOLING_BYTES = 128 * 1024


class Features:
    """Acts out a bucket's optional features. The store holds its lock around every use."""

    def __init__(self, settings: Settings) -> None:
        self.skipped_seconds = 0.0
        self.noncurrent: dict[tuple[str, str, int], StoredObject] = {}
        self._settings = settings
        self._started = self._now()
        self._soft_deleted: list[tuple[str, str, int, float]] = []  # Bucket, name, size, expiry.
        self._last_used: dict[tuple[str, str], float] = {}
        self._folders: set[tuple[str, str]] = set()

    def created(self, stored: StoredObject) -> None:
        self.used(stored)
        if self._settings.hierarchical:
            ends = (at + 1 for at, char in enumerate(stored.name) if char == "/")
            self._folders.update((stored.bucket, stored.name[:end]) for end in ends)

    def used(self, stored: StoredObject) -> None:
        if self._settings.autoclass:
            self._last_used[stored.bucket, stored.name] = self._now()

    def removed(self, stored: StoredObject, by_generation: bool) -> None:
        if self._settings.versioning and not by_generation:
            self.noncurrent[stored.bucket, stored.name, stored.generation] = stored
        elif self._settings.soft_delete_seconds:
            expiry = self._now() + self._settings.soft_delete_seconds
            self._soft_deleted.append((stored.bucket, stored.name, stored.size, expiry))

    def retained_bytes(self, bucket: str, prefix: str) -> int:
        now = self._now()
        self._soft_deleted = [entry for entry in self._soft_deleted if entry[3] > now]
        old = ((s.bucket, s.name, s.size) for s in self.noncurrent.values())
        copies = [*old, *(entry[:3] for entry in self._soft_deleted)]
        return sum(
            size for where, name, size in copies if where == bucket and name.startswith(prefix)
        )

    def is_cold(self, stored: StoredObject) -> bool:
        unused = self._now() - self._last_used.get((stored.bucket, stored.name), self._started)
        return (
            self._settings.autoclass
            and stored.size >= _COOLING_BYTES
            and unused >= _COOLING_SECONDS
        )

    def folders(self, bucket: str, prefix: str) -> list[str]:
        if not self._settings.hierarchical:
            raise ApiError(409, "The bucket does not support hierarchical namespace.")
        return sorted(
            name for where, name in self._folders if where == bucket and name.startswith(prefix)
        )

    def remove_folder(self, bucket: str, name: str, has_objects: bool) -> None:
        found = self.folders(bucket, name)
        if name not in found:
            raise ApiError(404, "The folder does not exist.")
        if has_objects or len(found) > 1:
            raise ApiError(409, "The folder you tried to delete is not empty.")
        self._folders.remove((bucket, name))

    def _now(self) -> float:
        return time.monotonic() + self.skipped_seconds


def require_not_held(stored: StoredObject) -> None:
    for attribute, kind in [("temporaryHold", "Temporary"), ("eventBasedHold", "Event-Based")]:
        if stored.attributes.get(attribute):
            raise ApiError(
                403,
                f"Object '{stored.bucket}/{stored.name}' is under active {kind} hold and cannot "
                "be deleted, overwritten or archived until hold is removed.",
                "objectUnderActiveHold",
            )
