"""The thread that keeps an eye on saves. It uses neither bucket nor disk, which can hang."""

from __future__ import annotations

import threading
import time
from typing import Callable

from tfckpt_hooks.events import logger
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.runtime.threads import join, start_thread
from tfckpt_hooks.training.snapshot.saver import SnapshotSaver

_TICK = 0.5
_STATUS_INTERVAL = 10.0
_PROGRESS_INTERVAL = 30.0


class Monitor:
    def __init__(
        self, writer: BackgroundPublisher, saving: SnapshotSaver, record_status: Callable[[], None]
    ) -> None:
        self._writer = writer
        self._saving = saving
        self._record_status = record_status
        self._stopped = threading.Event()
        self._thread = start_thread("monitor", self._run)

    def stop(self) -> None:
        self._stopped.set()
        join(self._thread, 10)

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:  # Without it, waits would have no limit.
            self._writer.fail(error)

    def _watch(self) -> None:
        last_status = last_progress = time.monotonic()
        committed = self._writer.publisher.committed_step
        while not self._stopped.wait(_TICK):
            now, previous = time.monotonic(), committed
            committed = self._writer.publisher.committed_step
            if committed != previous or now - last_status >= _STATUS_INTERVAL:
                last_status = now
                self._record_status()
            if committed != previous or not self._writer.backlog.steps:
                last_progress = now
            elif now - last_progress >= _PROGRESS_INTERVAL:
                last_progress = now
                self._log_progress()
            self._saving.supervise()

    def _log_progress(self) -> None:
        steps, transfer = self._writer.backlog.steps, self._writer.publisher.uploader.current
        sending = self._writer.backlog.sending
        if not sending or transfer is None:
            return
        total, idle = sending.local_size, time.monotonic() - transfer.last_progress
        left = max(0, total - transfer.sent)
        if transfer.speed and idle < _PROGRESS_INTERVAL:
            pace = f"{format_size(transfer.speed)}/s, {format_seconds(left / transfer.speed)} left"
        else:
            pace = f"no part has arrived for {format_seconds(idle)}"
        logger.info(
            "step %d is uploading: %s of %s, %s; %d more waiting.",
            sending.save.step,
            format_size(total - left),
            format_size(total),
            pace,
            len(steps) - 1,
        )
