import random

import pytest

from tfckpt_hooks.policy import fallback
from tfckpt_hooks.policy.pieces import cut, cut_into_pieces
from tfckpt_hooks.policy.units import GIB, MIB


def sizes(tensors, pieces):
    return [sum(span.length * tensors[span.position][1] for span in piece) for piece in pieces]


@pytest.mark.parametrize("seed", range(100))
def test_pieces_cover_every_element_once_and_in_order(seed):
    rng = random.Random(seed)
    kinds = [(0, 4), (1, 0), (1, 8), (63, 2), (1000, 4), (4097, 1), (3, 5000)]
    tensors, piece_bytes = rng.choices(kinds, k=rng.randint(1, 12)), rng.randint(1, 3000)
    pieces = list(cut(tensors, piece_bytes))
    reached = {}
    for span in (span for piece in pieces for span in piece):
        assert span.position >= max(reached, default=0)
        assert span.start == reached.get(span.position, 0)
        reached[span.position] = span.start + span.length
    assert reached == {position: elements for position, (elements, _) in enumerate(tensors)}
    assert all(size >= piece_bytes for size in sizes(tensors, pieces)[:-1])
    assert all(len({span.position for span in piece}) == len(piece) > 0 for piece in pieces)


@pytest.mark.parametrize("connections", [1, 3, 8, 32])
@pytest.mark.parametrize("total", [GIB, 5 * GIB + 4])
def test_a_large_variable_keeps_every_connection_busy_within_a_bounded_spool(total, connections):
    tensors = [(total // 4, 4)]
    each = sizes(tensors, cut_into_pieces(tensors, connections))
    assert len(each) % connections == 0
    spooled, sent, turns = [0] * connections, [0] * connections, []
    for size in each:  # Whichever connection is free first takes the next.
        free = sent.index(min(sent))
        turns.append(sent[free])
        spooled[free], sent[free] = size, sent[free] + size
        assert sum(spooled) < 400 * MIB
    assert max(sent) - min(sent) < MIB
    later = turns[connections:]
    assert all(b - a > max(each) / connections / 3 for a, b in zip(later, later[1:]))


def test_a_small_shard_is_one_piece():
    assert len(cut_into_pieces([(1000, 4), (1, 8), (1, 0)], 8)) == 1


@pytest.mark.parametrize(
    ("size", "time_left", "gathers"),
    [(MIB, 12, False), (MIB, 3, True), (GIB, 20, False), (GIB, 15, True)]
    + [(22 * GIB, seconds, False) for seconds in (25, 12, 3)],
)
def test_after_sigterm_a_gather_starts_late_and_only_if_it_can_finish(size, time_left, gathers):
    assert fallback.is_last_chance([size], time_left) == gathers
