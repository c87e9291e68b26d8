"""Cloud Storage's rules for buckets and objects: names, generations, preconditions and rates."""

from __future__ import annotations

import collections
import dataclasses
import fcntl
import itertools
import re
import threading
import time
from pathlib import Path
from typing import Any, Iterable, Sequence

from tfckpt_hooks.testing._server.blobs import Blob, BlobFolder, total_crc32c, total_size
from tfckpt_hooks.testing._server.catalog import Catalog, StoredObject
from tfckpt_hooks.testing._server.features import Features, require_not_held
from tfckpt_hooks.testing._server.replies import ApiError
from tfckpt_hooks.testing._settings import Settings

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")


@dataclasses.dataclass(frozen=True)
class Target:
    """An object's name, and what a request demands of the object under it."""

    bucket: str
    name: str
    generation: int | None = None
    if_generation_match: int | None = None
    rate_limited: bool = True


class Store:
    """Changes objects. Each method is atomic. Hold `lock` to make several of them one step."""

    def __init__(self, settings: Settings) -> None:
        self.lock = threading.RLock()
        self.features = Features(settings)
        self._defaults = {"eventBasedHold": True} if settings.default_hold else {}
        self._folder = Path(settings.folder)
        self._consumed_destination = settings.consumed_destination
        self._name_interval = settings.name_interval
        self._changed_at: collections.OrderedDict[tuple[str, str], float]
        self._changed_at = collections.OrderedDict()
        self._catalogs: dict[str, Catalog] = {}
        self._generation = 0

        settings.private_folder.mkdir(parents=True, exist_ok=True)
        self._folder_lock = (settings.private_folder / "lock").open("w")
        try:
            fcntl.flock(self._folder_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._folder_lock.close()
            raise OSError(f"Another emulator is using {self._folder}") from None
        self.blobs = BlobFolder(settings.private_folder / "blobs")
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.blobs.close()
        self._folder_lock.close()

    def create_bucket(self, bucket: str) -> bool:
        """Creates a bucket, and returns False if it was there already."""
        if not _BUCKET_NAME.fullmatch(bucket):
            raise ApiError(400, f"Invalid bucket name: {bucket!r}")
        try:
            (self._folder / bucket).mkdir()
        except FileExistsError:
            return False
        return True

    def require_bucket(self, bucket: str) -> None:
        with self.lock:
            self._catalog(bucket)

    def get(self, target: Target) -> StoredObject:
        with self.lock:
            stored = self._catalog(target.bucket).objects.get(target.name)
            old = (target.bucket, target.name, target.generation or 0)
            stored = self.features.noncurrent.get(old, stored)
        if stored is None or target.generation not in (None, stored.generation):
            raise ApiError(404, f"No such object: {target.bucket}/{target.name}")
        _check_precondition(target, stored)
        return stored

    def read(self, target: Target) -> StoredObject:
        with self.lock:
            stored = self.get(target)
            self.features.used(stored)
        return stored

    def update(self, target: Target, fields: dict[str, Any]) -> None:
        with self.lock:
            stored = self.get(target)
            attributes = {k: v for k, v in {**stored.attributes, **fields}.items() if v}
            self._catalog(target.bucket).put(dataclasses.replace(stored, attributes=attributes))

    def put(
        self, target: Target, blobs: Sequence[Blob], attributes: dict[str, Any], purge: bool = False
    ) -> StoredObject:
        """Stores an object. With `purge`, no billable copy stays of the one that it replaces."""
        attributes = {**self._defaults, **attributes}
        check_object_name(target.name)
        size, checksum = total_size(blobs), total_crc32c(blobs)
        with self.lock:
            catalog = self._catalog(target.bucket)
            # Holding the old object until we return frees its files outside the lock.
            replaced = catalog.objects.get(target.name)
            _check_precondition(target, replaced)
            if replaced:
                require_not_held(replaced)
            self._admit_change(target)
            self._generation = generation = max(self._generation + 1, time.time_ns() // 1000)
            stored = StoredObject(
                target.bucket, target.name, generation, size, checksum, tuple(blobs), attributes
            )
            catalog.put(stored)
            self.features.created(stored)
            if replaced and not purge:
                self.features.removed(replaced, by_generation=False)
        return stored

    def put_consuming(
        self,
        target: Target,
        blobs: Sequence[Blob],
        attributes: dict[str, Any],
        sources: Sequence[StoredObject],
    ) -> StoredObject:
        """Writes `target` and deletes `sources`, of which no billable copy stays."""
        generations: dict[str, int | None] = {source.name: source.generation for source in sources}
        fate = self._consumed_destination if target.name in generations else None
        if fate == "refused":
            raise ApiError(400, "The destination cannot be one of the sources to delete.")
        for source in sources:
            require_not_held(source)

        def consume(names: Iterable[str]) -> None:
            for name in names:
                source = Target(target.bucket, name, generations[name], rate_limited=False)
                self.delete(source, purge=True)

        with self.lock:
            if fate == "deleted_first":
                consume(generations)
                return self.put(target, blobs, attributes)
            stored = self.put(target, blobs, attributes, purge=fate in ("replaced", "deleted"))
            generations[target.name] = stored.generation
            consume(name for name in generations if name != target.name or fate == "deleted")
        return stored

    def delete(self, target: Target, purge: bool = False) -> None:
        with self.lock:
            stored = self.get(target)
            require_not_held(stored)
            self._admit_change(target)
            version = (stored.bucket, stored.name, stored.generation)
            if not self.features.noncurrent.pop(version, None):
                self._catalog(target.bucket).remove(stored.name)
            if not purge:
                self.features.removed(stored, by_generation=target.generation is not None)

    def entries(
        self,
        bucket: str,
        prefix: str,
        delimiter: str = "",
        start: str = "",
        limit: int | None = None,
    ) -> list[tuple[str, StoredObject | None]]:
        with self.lock:
            walk = self._catalog(bucket).walk(prefix, delimiter, start)
            return list(itertools.islice(walk, limit))

    def _load(self) -> None:
        self.create_bucket("bucket")
        for path in self._folder.iterdir():
            if self._is_bucket(path.name):
                self._catalog(path.name)
        self.blobs.remove_orphans()
        self._generation = max(
            (stored.generation for c in self._catalogs.values() for stored in c.objects.values()),
            default=0,
        )

    def _is_bucket(self, name: str) -> bool:
        return bool(_BUCKET_NAME.fullmatch(name)) and (self._folder / name).is_dir()

    def _catalog(self, bucket: str) -> Catalog:
        if bucket not in self._catalogs:
            if not self._is_bucket(bucket):
                raise ApiError(404, "The specified bucket does not exist.")
            self._catalogs[bucket] = Catalog(self._folder / bucket, self.blobs)
        return self._catalogs[bucket]

    def _admit_change(self, target: Target) -> None:
        if not target.rate_limited:
            return
        now = time.monotonic()
        recent = self._changed_at
        while recent and now - next(iter(recent.values())) >= self._name_interval:
            recent.popitem(last=False)
        if (target.bucket, target.name) in recent:
            raise ApiError(
                429,
                f"The object {target.bucket}/{target.name} exceeded the rate limit for object "
                "mutation operations (create, update, and delete).",
            )
        recent[target.bucket, target.name] = now


def check_object_name(name: str) -> None:
    if (
        not 1 <= len(name.encode()) <= 1024
        or "\r" in name
        or "\n" in name
        or name in (".", "..")
        or name.startswith(".well-known/acme-challenge/")
    ):
        raise ApiError(400, f"The specified object name is not valid: {name!r}")


def _check_precondition(target: Target, stored: StoredObject | None) -> None:
    if target.if_generation_match not in (None, stored.generation if stored else 0):
        raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")
