"""What a checkpoint's `.meta` says of its variables. The graph, nearly all of it, is skipped."""

from __future__ import annotations

import re
from typing import Callable, Iterator

from tfckpt_hooks.formats.wire import FormatError, read_fields, read_varint

_COLLECTION = 4
_MOST_FIELDS = 1000  # One for each collection and signature.
_MOST_BYTES = 64 * 2**20  # Of that one collection.
_TRAINABLE = b"\n\x13trainable_variables"


def trainable_names(read: Callable[[int, int], bytes], size: int) -> set[str]:
    """Returns the trainable variables' names, as a Saver gives them by default."""
    for tag, head, start, end in _walk(read, size):
        if tag == _COLLECTION and head.startswith(_TRAINABLE) and end - start <= _MOST_BYTES:
            return set(map(_name, _field(_field(_field([read(start, end)], 2), 2), 1)))
    return set()


def is_cut_short(read: Callable[[int, int], bytes], size: int) -> bool:
    """Tells whether it ends in the middle of a field. The format has no checksum to say more."""
    try:
        return max((end for *_, end in _walk(read, size)), default=1) > size
    except FormatError:  # It may be text, which TensorFlow reads too.
        return False


def _walk(read: Callable[[int, int], bytes], size: int) -> Iterator[tuple[int, bytes, int, int]]:
    """Yields the tag, the first bytes, the start and the end of each of its fields."""
    at = 0
    for _ in range(_MOST_FIELDS):
        if at >= size:
            return
        head = read(at, at + 64) + b"\1\1"  # So that a number that is cut short leads past the end.
        key, used = read_varint(head, 0)
        length, used = read_varint(head, used)
        if key & 7 != 2:
            break
        start, at = at + used, at + used + length
        yield key >> 3, head[used:], start, at
    raise FormatError("it is no meta graph")


def _field(messages: list[bytes], wanted: int) -> list[bytes]:
    return [value for one in messages for tag, _, value in read_fields(one) if tag == wanted]


def _name(variable: bytes) -> str:
    whole = _field(_field([variable], 4), 1)  # Of a partitioned variable.
    name = b"".join((whole or _field([variable], 1))[:1])
    return re.sub(":0$", "", name.decode(errors="replace"))
