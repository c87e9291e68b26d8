"""Decides when a launch takes its run over, which stops any other job there (promise 11)."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
from typing import Any

import tensorflow.compat.v1 as tf

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import records
from tfckpt_hooks.operations.status import find_job
from tfckpt_hooks.policy.retention import Retention, SaverRetention
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.publish.heartbeat import HeartbeatWriter
from tfckpt_hooks.publish.journal import JournalWriter
from tfckpt_hooks.publish.recoverer import Recovery, RecoveryPreview
from tfckpt_hooks.publish.save_requests import SaveRequests
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.runtime.waiting import wait_until
from tfckpt_hooks.stage.open_shards import StagedShards

_STAT_LIMIT = 2.0


@dataclasses.dataclass(eq=False)
class Takeover:
    """Takes over before the first session, or beside a live job only once a step has worked.

    Without `rules`, the job goes by the last job's, so that a forgotten flag deletes nothing.
    """

    _clock: Clock
    _background: BackgroundPublisher
    _heartbeat: HeartbeatWriter
    _journal: JournalWriter
    _requests: SaveRequests
    _staged_shards: StagedShards
    _rules: Retention | None

    def __post_init__(self) -> None:
        self.is_beside_a_live_job = self.continues = False  # As of the last `look`.
        self._publisher, self._recoverer = self._background.publisher, self._background.recoverer
        self._early: Recovery | None = None
        self._trial: Recovery | None = None  # What the session that is on trial has restored.
        self._needs_mending = False

    @property
    def is_done(self) -> bool:
        return bool(self._publisher.run_id)

    def look(self, basename: str | None = None) -> RecoveryPreview:
        """Finds where training would go on from, and what the last job is doing."""
        preview = self._background.look(basename)
        self._needs_mending = preview.needs_mending
        last = find_job(self._background.reader, self._clock, self._background.stage)
        self.is_beside_a_live_job = bool(
            last
            and last.state == records.RUNNING
            and (last.locks_stage or last.age < records.LATE_SECONDS)
        )
        self.continues = bool(
            last
            and last.process == (socket.gethostname(), os.getpid())
            and last.state == records.FINISHED
        )
        known = last.beat.retention.rules if last and last.beat.retention else None
        if self._rules is None and known and (known.keep_best or known.keep_every_steps):
            self._rules = known
            logger.info("No Retention is set, so the last job's holds: %s.", known)
        self._publisher.retention = SaverRetention(rules=self._rules or Retention())
        return preview

    def recover_early(self) -> None:
        """Takes over and recovers before the graph is built."""
        self._early = self._early or self._recover(basename=None)

    def before_the_first_session(self, basename: str, may_try: bool) -> Recovery:
        """Returns where it starts. Only a session that cannot disturb another job `may_try`."""
        if self._early and self._recoverer.basename == basename:
            return self._early
        can_restore = self._publisher.latest_path and not self._needs_mending
        if self.is_beside_a_live_job and may_try and can_restore and not self.is_done:
            logger.info("Another job may be alive here. This one takes over after its first step.")
            self._background.stage.create()
            self._trial = self._recoverer.starting_point()
            return self._trial
        return self._recover(basename)

    def before_another_session(self, basename: str) -> Recovery:
        self._trial = None
        return self._recover(basename)

    def follow_the_saver(self, saver_def: Any, companions: tuple[str, ...]) -> None:
        """Adds the Saver's own rules of what to keep."""
        rules, keep = self._publisher.retention.rules, max(0, saver_def.max_to_keep)
        seconds = saver_def.keep_checkpoint_every_n_hours * 3600
        self._publisher.retention = SaverRetention(keep, seconds, rules, companions)
        if rules and (rules.keep_best or rules.keep_every_steps) and not keep:
            logger.warning(
                "Every regular checkpoint is kept. For Retention, set keep_checkpoint_max."
            )

    def end_trial(self) -> None:
        """Takes over, if that was put off. If the run has moved on, it asks for a new session."""
        trial, self._trial = self._trial, None
        if trial and self._recover(self._recoverer.basename).path != trial.path:
            raise tf.errors.AbortedError(None, None, "The other job has saved a newer checkpoint.")

    def _recover(self, basename: str | None) -> Recovery:
        is_first, stage = not self.is_done, self._background.stage
        if self._background.reader.url("").startswith("gs://"):
            keep = functools.partial(self._staged_shards.keep_newest, stage)
            # The disk may hang, which recovery then reports.
            wait_until(self._clock, in_background(self._clock, "stat", keep).done, _STAT_LIMIT)
        recovery = self._background.recover(basename)
        if is_first:
            step = self._publisher.latest_step
            self._journal.start(step if recovery.path else 0, stage.heartbeat)
            self._heartbeat.start(step if recovery.path else None)
            in_background(self._clock, "requests", self._requests.run)
        return recovery
