"""An open `model_dir`: its store, with the retries, threads and clock that its users share."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from pathlib import Path
from typing import Any, Iterator

from tfckpt_hooks.events import EventLog
from tfckpt_hooks.policy.pacing import RateLimit, unbound_rate_limit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.thresholds import DEFAULT, Thresholds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.health import BucketHealth
from tfckpt_hooks.storage.location import Location, parse_location
from tfckpt_hooks.storage.pacing import PacedStore, Pacer
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore
from tfckpt_hooks.storage.store import Store

IAM_SECONDS = 600.0
JOIN_LIMIT = 2.0
_BRIEF_ATTEMPTS = 8
_GLANCE = RetryPolicy(initial_delay=0.25, max_delay=1, deadline=5, stall_timeout=5)


@dataclasses.dataclass
class Connection:
    """`store` retries by the policy, `brief_store` gives up soon, and `single_attempts` never."""

    location: Location
    single_attempts: Store
    pacer: Pacer
    retry: RetryPolicy
    clock: Clock
    rng: random.Random
    pool: ThreadPool
    events: EventLog
    user_project: str | None = None
    public: bool = False  # It, and the folders that it looks into, may be read anonymously.
    thresholds: Thresholds = DEFAULT

    def __post_init__(self) -> None:
        self.health = BucketHealth(self.clock, self.events)
        self._retrier = self.new_retrier()
        self.store = RetryingStore(self.single_attempts, self._retrier)
        brief = self.new_retrier(
            max_attempts=_BRIEF_ATTEMPTS, max_delay=min(self.retry.max_delay, 2)
        )
        self.brief_store = RetryingStore(self.single_attempts, brief)

    def new_retrier(self, **changes: Any) -> Retrier:
        policy = dataclasses.replace(self.retry, **changes)
        return Retrier(policy, self.clock, self.rng, self.health)

    def wait_for_permissions(self) -> None:
        """Retries refusals from now on, since what was allowed at the start may soon be again."""
        self._retrier.forbidden_limit = IAM_SECONDS

    def unheard_store(self, policy: RetryPolicy) -> Store:
        """Returns the store with those retries, which do not count as signs of an outage."""
        return RetryingStore(self.single_attempts, Retrier(policy, self.clock, self.rng))

    def open_folder(self, folder: str) -> Store:
        """Opens another folder for a quick look. The caller closes it."""
        store = self.open_unretried(folder, _GLANCE, self.public)
        return RetryingStore(store, Retrier(_GLANCE, self.clock, random.Random()))

    @contextlib.contextmanager
    def patient_store(self, folder: str, public: bool = False) -> Iterator[Store]:
        """Yields a store for this folder or another, with this connection's retries."""
        if parse_location(folder) == self.location:
            yield self.store
        else:
            with contextlib.closing(self.open_unretried(folder, public=public)) as store:
                yield RetryingStore(store, self.new_retrier())

    def open_unretried(
        self, folder: str, retry: RetryPolicy | None = None, public: bool = False
    ) -> Store:
        pacer = Pacer(unbound_rate_limit(None), self.clock)
        place, retry = parse_location(folder), retry or self.retry
        return _open_store(
            place, retry, pacer, self.clock, self.user_project, public, self.thresholds
        )

    def close(self) -> None:
        """Cuts whatever is in flight."""
        self.clock.cancel()
        self.store.close()
        self.pool.wait_until_idle(JOIN_LIMIT)


def connect(
    location: Location,
    retry: RetryPolicy,
    rate: RateLimit,
    user_project: str | None,
    low_priority: bool = False,
    public: bool = False,
    thresholds: Thresholds = DEFAULT,
) -> Connection:
    """Opens a run, and sends nothing. One that may be `public` needs no credentials."""
    clock = Clock(thresholds.report_interval)
    pacer, events = Pacer(rate, clock), EventLog(clock)
    store = _open_store(location, retry, pacer, clock, user_project, public, thresholds)
    # More threads than connections, so that one that is backing off leaves none idle.
    pool = ThreadPool(clock, 2 * rate.max_concurrency, "request", low_priority)
    rng = random.Random()  # Our own, since training code often seeds the shared one.
    return Connection(
        location, store, pacer, retry, clock, rng, pool, events, user_project, public, thresholds
    )


def _open_store(
    location: Location,
    retry: RetryPolicy,
    pacer: Pacer,
    clock: Clock,
    user_project: str | None,
    public: bool,
    thresholds: Thresholds,
) -> Store:
    """Opens a paced store that makes one attempt at each request."""
    if location.bucket is None:
        return PacedStore(FolderStore(Path(location.path), clock), pacer, clock, name_interval=0)
    # Google's libraries are slow to import, and a folder does not need them.
    from tfckpt_hooks.storage.gcs import GcsStore
    from tfckpt_hooks.storage.gcs_client import GcsClient

    client = GcsClient(retry.stall_timeout, pacer.max_concurrency, user_project, public=public)
    store = GcsStore(location.bucket, location.path, client)
    return PacedStore(store, pacer, clock, thresholds.name_interval)
