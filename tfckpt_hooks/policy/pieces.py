"""How tensors are cut up and put together, so that each transfer has about the same size."""

from __future__ import annotations

import itertools
import math
from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple

from tfckpt_hooks.policy.thresholds import DEFAULT, Thresholds

# A tensor's number of elements, and the bytes of one.
Extent = Tuple[int, int]

_STAGGER = 0.3  # How far a connection's first and last piece may be from the usual size.
_ALIGNMENT = 64  # TensorFlow slices without copying only at such multiples.


class Span(NamedTuple):
    position: int  # Of the tensor in its shard.
    start: int
    length: int


def cut_into_pieces(
    tensors: Sequence[Extent], connections: int, sizes: Thresholds = DEFAULT
) -> list[list[Span]]:
    """Cuts a segment so that its host's connections pause in turn, and finish together.

    A connection stands idle while its next piece is spooled. With equal pieces all would spool at
    once, and wait for each other's share of the host's cores and disk.
    """
    total = sum(elements * size for elements, size in tensors)
    rounds = math.ceil(total / sizes.most_spooled)
    if rounds > 1:
        leads = [_STAGGER * ((2 * n + 1) / connections - 1) for n in range(connections)]
        middle = [1.0] * connections * (rounds - 2)
        shares = [*(1 + lead for lead in leads), *middle, *(1 - lead for lead in leads)]
    else:
        shares = [1.0] * max(1, min(connections, total // sizes.least_direct_piece))
    return list(cut(tensors, *(max(1, math.ceil(total * s / len(shares))) for s in shares)))


def connections_used(total: int, connections: int) -> int:
    """Returns how many connections a host with `total` bytes would use."""
    return min(connections, len(cut_into_pieces([(total, 1)], connections)))


def cut(tensors: Iterable[Extent], *piece_bytes: int) -> Iterator[list[Span]]:
    """Yields pieces that name every tensor, in order. Only the last is smaller than asked.

    The last of `piece_bytes` holds for all further pieces.
    """
    piece: list[Span] = []
    sizes = itertools.chain(piece_bytes, itertools.repeat(piece_bytes[-1]))
    room = next(sizes)
    for position, (elements, size) in enumerate(tensors):
        start = 0
        while True:
            if room <= 0 and elements * size:
                yield piece
                piece, room = [], next(sizes)
            fitting = math.ceil(room / size / _ALIGNMENT) * _ALIGNMENT if size else elements
            length = min(elements - start, max(fitting, 0))
            piece.append(Span(position, start, length))
            start += length
            room -= length * size
            if start == elements:
                break
    yield piece
