"""A reader's summaries: written through any outage, and noted as scores."""

from __future__ import annotations

import collections
from typing import Any, Callable

from tfckpt_hooks.publish.appender import Appender
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.summaries.event_files import NullEventWriter, StagedEventWriter


class PatientEventWriter(StagedEventWriter):
    """Writes events to a bucket. As with TensorFlow's, they are there when `flush` returns."""

    def __init__(self, logdir: str, reader: PatientReader) -> None:
        self._reader, self._appender = reader, Appender(logdir)
        super().__init__(logdir, "", self._appender.append)

    def flush(self) -> None:
        if self._appender.has_unsent:
            with self._reader.connected(self._logdir) as connection:
                self._appender.send_to(connection.store)


class ScoringEventWriter(NullEventWriter):
    """Passes events on. At each flush, `record(step, scores)` gets their scalars."""

    def __init__(self, inner: Any, record: Callable[[int, dict[str, float]], None]) -> None:
        super().__init__(inner.get_logdir())
        self._inner = inner
        self._record = record
        self._scores: dict[int, dict[str, float]] = collections.defaultdict(dict)

    def add_event(self, event: Any) -> None:
        self._inner.add_event(event)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                self._scores[event.step][value.tag] = value.simple_value

    def flush(self) -> None:
        self._inner.flush()
        while self._scores:
            self._record(*self._scores.popitem())

    def close(self) -> None:
        self.flush()
        self._inner.close()
