"""What a checkpoint's `.meta` says of its variables. The graph, nearly all of it, is skipped."""

from __future__ import annotations

import re
from typing import Callable

from tfckpt_hooks.formats.wire import FormatError, read_fields, read_varint

_COLLECTION = 4
_MOST_FIELDS = 1000  # One for each collection and signature.
_MOST_BYTES = 64 * 2**20  # Of that one collection.
_TRAINABLE = b"\n\x13trainable_variables"


def trainable_names(read: Callable[[int, int], bytes], size: int) -> set[str]:
    """Returns the trainable variables' names, as a Saver gives them by default."""
    at = 0
    for _ in range(_MOST_FIELDS):
        if at >= size:
            return set()
        head = read(at, at + 64)
        key, used = read_varint(head, 0)
        length, used = read_varint(head, used)
        if key & 7 != 2:
            break
        start, at = at + used, at + used + length
        if key >> 3 == _COLLECTION and head.startswith(_TRAINABLE, used) and length <= _MOST_BYTES:
            return set(map(_name, _field(_field(_field([read(start, at)], 2), 2), 1)))
    raise FormatError("it is no meta graph")


def _field(messages: list[bytes], wanted: int) -> list[bytes]:
    return [value for one in messages for tag, _, value in read_fields(one) if tag == wanted]


def _name(variable: bytes) -> str:
    whole = _field(_field([variable], 4), 1)  # Of a partitioned variable.
    name = b"".join((whole or _field([variable], 1))[:1])
    return re.sub(":0$", "", name.decode(errors="replace"))
