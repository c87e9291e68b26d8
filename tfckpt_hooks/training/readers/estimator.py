"""What an attached Estimator's `evaluate`, `predict` and export do around TensorFlow's own."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import os
from typing import Any, Callable, Iterator

from tfckpt_hooks.formats import names
from tfckpt_hooks.storage.location import folder_within, parse_location
from tfckpt_hooks.training.patches.readers import opening_event_files
from tfckpt_hooks.training.readers.building import attempt_at
from tfckpt_hooks.training.readers.event_writer import PatientEventWriter
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.readers.sessions import ReaderSessions
from tfckpt_hooks.training.restoring.attempts import keep_trying


def evaluate(reader: PatientReader, call: dict[str, Any], stock: Callable[[], Any]) -> Any:
    model_dir = os.fspath(call["self"].model_dir)
    event_files = opening_event_files(patient_event_files(reader))
    with _restoring(reader, call) as (patiently, _), event_files:
        results = patiently(stock)
        # While it is still held, since its score may be what keeps it.
        folder, prefix = names.split_path(os.fsdecode(call["checkpoint_path"] or ""))
        if folder_within(parse_location(model_dir), folder) == "":
            stem = f"{call['name']}/" if call.get("name") else ""
            scalars = ((key, value) for key, value in results.items() if key != "global_step")
            scores = {stem + key: float(v) for key, v in scalars if isinstance(v, numbers.Real)}
            reader.record_scores(model_dir, prefix, scores)
    return results


def predict(reader: PatientReader, call: dict[str, Any], stock: Callable[[], Any]) -> Iterator[Any]:
    def begin() -> tuple[list[Any], Any]:
        predictions: Any = stock()
        return list(itertools.islice(predictions, 1)), predictions

    with _restoring(reader, call) as (patiently, sessions):
        first, rest = patiently(begin)
        with contextlib.closing(rest):
            yield from sessions.once_each(itertools.chain(first, rest))


def export(reader: PatientReader, call: dict[str, Any], stock: Callable[[], Any]) -> Any:
    """Exports from a download, since any op that we added would be exported too."""
    path = os.fsdecode(call.get("checkpoint_path") or reader.latest(call["self"].model_dir) or "")
    with reader.reading(path), reader.local_copy(path, is_checkpoint=True) as copy:
        call["checkpoint_path"] = copy
        return stock()


def patient_event_files(reader: PatientReader) -> Callable[[str, Callable[[], Any]], Any]:
    return lambda logdir, stock: (
        PatientEventWriter(logdir, reader) if logdir.startswith("gs://") else stock()
    )


@contextlib.contextmanager
def _restoring(
    reader: PatientReader, call: dict[str, Any]
) -> Iterator[tuple[Callable[[Callable[[], Any]], Any], ReaderSessions]]:
    """Yields a way to make the call, which builds the graph anew if an outage stops that."""
    model_dir = call["self"].model_dir
    path = call["checkpoint_path"] = call.get("checkpoint_path") or reader.latest(model_dir)
    path = os.fsdecode(path or "")
    folder = names.split_path(path)[0] if path.startswith("gs://") else model_dir
    with reader.reading(path), reader.connected(folder) as connection:
        hook = ReaderSessions(connection, reader.rate, path)
        call["hooks"] = [*(call.get("hooks") or ()), hook]

        def patiently(run: Callable[[], Any]) -> Any:
            return keep_trying(connection, attempt_at(run, lambda: hook.has_begun, reader))

        yield patiently, hook
