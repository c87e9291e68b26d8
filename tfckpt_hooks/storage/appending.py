"""Two ways to add bytes to an object. Each returns False if they must go in a new one."""

from __future__ import annotations

from typing import Callable

from tfckpt_hooks.errors import Forbidden, NotFound, PreconditionFailed, StoreError
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, Store

_FULL_BYTES = 2**20  # Each append may send, or be billed for, a copy of the whole object.


def extend_by_rewriting(store: Store, old: ObjectInfo, body: Body) -> bool:
    """Writes the object anew. It needs no scratch object, so it suits a folder that is not ours."""
    if old.size >= _FULL_BYTES:
        return False
    store.write(old.name, Body.joining([Body.of_bytes(store.read_all(old)), body]), old.generation)
    return True


class Composer:
    """Sends only the new bytes, as a scratch object, and composes that onto the old one."""

    def __init__(self, new_scratch_name: Callable[[], str], copies_are_billed: bool) -> None:
        self._new_scratch_name = new_scratch_name
        self._copies_are_billed = copies_are_billed
        self._may_consume: bool | None = None  # Until the first append has tried it.

    def extend(self, store: Store, old: ObjectInfo, body: Body) -> bool:
        if self._copies_are_billed and old.size >= _FULL_BYTES:
            return False
        tail = None
        if self._may_consume is None:
            tail = write_by_consuming_append(store, self._new_scratch_name(), body)
            self._may_consume = tail is not None
        tail = tail or store.write(self._new_scratch_name(), body, ABSENT)
        try:
            # Unless they are consumed, soft delete and versioning bill a copy of both.
            store.compose(old.name, [old, tail], old.generation, consume=self._may_consume)
        except StoreError as error:
            if error.status not in (400, 403) or isinstance(error, Forbidden):
                raise
            store.delete(tail.name, tail.generation)
            return False
        if not self._may_consume:
            store.delete(tail.name, tail.generation)
        return True


def write_by_consuming_append(store: Store, scratch: str, body: Body) -> ObjectInfo | None:
    """Appends `body` to a new, empty object named `scratch`, and returns what that has become.

    This is a safe trial of a compose that consumes its own destination, which Google does not
    document. If the store refuses it or loses the object, this returns None and leaves nothing.
    """
    head = store.write(scratch, Body.of_bytes(b""), ABSENT)
    tail = store.write(f"{scratch}-tail", body, ABSENT)
    try:
        store.compose(scratch, [head, tail], head.generation, consume=True)
    except StoreError as error:
        if error.status != 400 and not isinstance(error, (NotFound, PreconditionFailed)):
            raise
    result = store.stat(scratch)
    if result and result.size == body.size:
        return result
    for info in (head, tail):
        store.delete(info.name, info.generation)
    return None
