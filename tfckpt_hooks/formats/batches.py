"""Groups ranges of a file, so that neighbours share a request."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, TypeVar

T = TypeVar("T")

BATCH_BYTES = 4 * 2**20
_WIDEST_GAP = 64 * 1024  # Reading past this much costs less than another request.


def in_batches(
    items: Iterable[T], span_of: Callable[[T], tuple[int, int]]
) -> Iterator[tuple[int, int, list[T]]]:
    """Yields the start, the end and the items of each batch. A larger item is alone in its own."""
    batch: list[T] = []
    start = end = 0
    for item in sorted(items, key=span_of):
        its_start, its_end = span_of(item)
        is_far = its_start - end > _WIDEST_GAP
        if batch and (is_far or max(end, its_end) - start > BATCH_BYTES + _WIDEST_GAP):
            yield start, end, batch
            batch = []
        start, end = (start, max(end, its_end)) if batch else (its_start, its_end)
        batch.append(item)
    if batch:
        yield start, end, batch
