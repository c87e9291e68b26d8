"""An open `model_dir`, with the threads and retries that one command uses."""

from __future__ import annotations

import random

from tfckpt_hooks.events import EventLog, logger
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.publish.recovery import lost_run_id
from tfckpt_hooks.run.integrity import CHECKSUMS
from tfckpt_hooks.run.reader import Examiner, folder_opener
from tfckpt_hooks.run.writer import RunWriter
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.location import Location, open_store
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore

CONCURRENCY = 16
_BUCKET_REQUESTS_PER_SECOND = 1000  # What a new bucket takes in writes; it takes more in reads.
_JOIN_LIMIT = 2.0


class Connection:
    """Opening one sends nothing. Leaving the `with` block cuts whatever is in flight."""

    def __init__(
        self, location: Location, deadline: float, user_project: str | None, depth: int = CHECKSUMS
    ) -> None:
        self.location = location
        self.clock = Clock()
        self.rng = random.Random()
        self.journal = EventLog(self.clock.time)
        self.workers = ThreadPool(CONCURRENCY, "command")
        # Waits and stalls shrink with the deadline, so that a short one still holds several tries.
        self.retry = RetryPolicy(
            initial_delay=min(0.5, deadline / 5),
            max_delay=min(30, deadline / 5),
            deadline=deadline,
            stall_timeout=min(60, max(2, deadline / 4)),
        )
        rate = RateLimit(
            requests_per_second=_BUCKET_REQUESTS_PER_SECOND if location.bucket else None,
            max_concurrency=CONCURRENCY,
        )
        self.single_attempts = open_store(location, self.retry, rate, self.clock, user_project)
        retrier = Retrier(self.retry, self.clock, self.rng, self.journal.note_retry)
        self.store = RetryingStore(self.single_attempts, retrier)
        self.open_folder = folder_opener(self.clock, user_project)
        self.examiner = Examiner(self.store, self.open_folder, depth)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clock.cancel()
        self.store.close()
        self.workers.close(_JOIN_LIMIT)

    def new_run(self) -> RunWriter:
        return RunWriter(self.store, self.clock, self.rng, self.workers, self.journal)

    def take_over(self, run: RunWriter, stage: Stage | None = None) -> None:
        logger.warning("Taking over %s. A job that is still saving there will stop.", self.location)
        run.ownership.take(lambda: lost_run_id(self.store, stage))
