"""The cheapest append is a compose that consumes its own destination. This tries that safely.

Google does not say that the new object is spared when the old one is deleted as a source.
"""

from __future__ import annotations

from tfckpt_hooks.errors import NotFound, PreconditionFailed, StoreError
from tfckpt_hooks.storage.store import ABSENT, Body, ObjectInfo, Store


def write_by_consuming_append(store: Store, scratch: str, body: Body) -> ObjectInfo | None:
    """Appends `body` to a new, empty object named `scratch`, and returns what that has become.

    If the store refuses this or loses the object, it returns None and leaves nothing behind.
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
