"""Building a graph may read the bucket before there is a session: a warm start, a vocabulary."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from tfckpt_hooks.errors import RetriesExhausted, StoreError
from tfckpt_hooks.training.patches.readers import finding_checkpoints
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.tf_errors import READING, as_attempt


def attempt_at(
    run: Callable[[], Any], has_begun: Callable[[], bool], reader: PatientReader
) -> Callable[[], Any]:
    """Wraps `run` for a `Retrier`, which repeats it after a bucket's fault until it `has_begun`."""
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

    def build() -> Any:
        sources.clear()
        with held, finding_checkpoints(find):
            return run()

    return as_attempt("build the graph", build, reader.has, lambda: {} if has_begun() else READING)
