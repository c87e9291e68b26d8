"""Reads and changes small objects that others may be changing too."""

from __future__ import annotations

import contextlib
import random
from typing import Callable, TypeVar

from tfckpt_hooks.errors import NotFound, PreconditionFailed
from tfckpt_hooks.formats import crc, records
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.store import Body, ObjectInfo, ReadableStore, Store, generation_of

T = TypeVar("T")
_TRIES, _QUICK_TRIES = 10, 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 4.0


def despite_races(change: Callable[[], T], tries: int = _TRIES) -> T:
    """Repeats a read-then-write whose reading was overtaken, as by an old job's late request.

    A race or two are retried at once. More mean rivals, whom random, growing pauses spread out.
    """
    for lost in range(1, tries):
        with contextlib.suppress(PreconditionFailed, NotFound):
            return change()
        if lost >= _QUICK_TRIES:
            longest = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (lost - _QUICK_TRIES))
            Clock().sleep(random.SystemRandom().uniform(0, longest))
    return change()


def update(
    store: Store,
    name: str,
    change: Callable[[ObjectInfo | None], Body | bytes | None],
    tries: int = _TRIES,
) -> ObjectInfo | None:
    """Replaces an object by compare-and-swap, unless `change` returns None for it."""

    def swap() -> ObjectInfo | None:
        old = store.stat(name)
        new = change(old)
        body = Body.of_bytes(new) if isinstance(new, bytes) else new
        return old if body is None else store.write(name, body, generation_of(old))

    return despite_races(swap, tries)


def read_record(store: ReadableStore, info: ObjectInfo | None) -> bytes:
    """Reads one of our records. One that is missing, compressed or too large reads as empty."""
    is_readable = info and info.size <= records.MAX_RECORD_BYTES and not info.gzipped
    return read_checked(store, info) if info and is_readable else b""


def read_checked(store: ReadableStore, info: ObjectInfo) -> bytes:
    """Reads a whole object. A bad read counts as a lost race, so that the caller looks again."""
    data = store.read_all(info)
    if info.crc not in (None, crc.crc32c(data)):
        raise NotFound(f"{store.url(info.name)} reads differently each time")
    return data


def new_id(rng: random.Random) -> str:
    return f"{rng.getrandbits(64):016x}"
