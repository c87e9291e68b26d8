"""Building a graph may read the bucket before there is a session: a warm start, a vocabulary."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from tfckpt_hooks.errors import RetriesExhausted, StoreError, TransientError
from tfckpt_hooks.training.patches.readers import finding_checkpoints
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.tf_errors import BadReads, brief, is_unseen, may_pass


def attempt_at(
    run: Callable[[], Any], has_begun: Callable[[], bool], reader: PatientReader
) -> Callable[[], Any]:
    """`run`, but until its session `has_begun` an error that may pass is a `TransientError`."""
    bad_reads = BadReads()
    sources: set[str] = set()
    held = contextlib.ExitStack()

    def find(path: str, stock: Callable[[], Any]) -> Any:
        if has_begun() or not path.startswith("gs://"):
            return stock()
        try:
            source = path if reader.has(path) else reader.latest(path)
        except RetriesExhausted:
            raise
        except StoreError:  # TensorFlow may see what we do not.
            return stock()
        if source and source not in sources:
            sources.add(source)
            held.enter_context(reader.reading(source))
        return source or stock()

    def is_missed(error: Exception) -> bool:
        return is_unseen(error) and any(s in str(error) and reader.has(s) for s in sources)

    def attempt() -> Any:
        sources.clear()
        try:
            with held, finding_checkpoints(find):
                return run()
        except Exception as error:
            if has_begun() or not (may_pass(error) or bad_reads.excuse(error) or is_missed(error)):
                raise
            raise TransientError(f"cannot build the graph: {brief(error)}") from error

    return attempt
